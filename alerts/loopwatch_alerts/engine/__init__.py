"""Judges what has arrived, on a schedule."""
