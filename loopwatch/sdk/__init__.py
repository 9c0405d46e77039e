"""Traces the agent from inside its process. This code must be fast, use bounded memory and never raise."""
