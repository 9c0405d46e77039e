"""Helpers that the tests share."""

import atexit
import gc

# The tests and their agents import whole frameworks, and garbage collection would add half to that time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
