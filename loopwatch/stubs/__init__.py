"""Stand-ins for an agent's tools in a test, which give recorded results."""
