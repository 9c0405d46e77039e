"""What runs in the agent's process. It is quick, holds bounded memory, and lets no error of its own out."""
