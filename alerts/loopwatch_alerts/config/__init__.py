"""Which settings are in force for a service or a tool."""
