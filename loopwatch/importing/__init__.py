"""`loopwatch import`: loads saved traces into a server, at their own times."""
