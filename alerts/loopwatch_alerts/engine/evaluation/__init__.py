"""Keeps live runs in memory and applies the rules to them."""
