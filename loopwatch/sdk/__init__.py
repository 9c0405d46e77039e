"""What runs in the agent's process to trace it. It is quick, holds bounded memory, and lets no error of its own out."""
