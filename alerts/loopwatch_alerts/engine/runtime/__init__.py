"""Starts and stops the engine's jobs, on the server that holds the lease."""
