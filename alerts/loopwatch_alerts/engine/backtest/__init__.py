"""Replays stored runs under other settings."""
