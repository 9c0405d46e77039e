"""Alerts, silences, and how amounts, times and names are spelled."""
