"""Reads large arguments and results without stalling the event loop.

A worker thread is not enough: one call of a JSON codec or a regular expression holds the GIL until it is done. So a
large value is cut into slices, and each slice goes through the code that reads small values.
"""
