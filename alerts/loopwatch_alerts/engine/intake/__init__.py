"""Finds the spans that the engine has not yet seen."""
