"""Turns findings into alerts, and keeps stored alerts up to date."""
