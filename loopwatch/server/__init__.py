"""`loopwatch serve`."""
