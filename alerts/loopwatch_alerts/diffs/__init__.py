"""How two prompts differ. Pages show all of it, and a diagnosis quotes a part."""
