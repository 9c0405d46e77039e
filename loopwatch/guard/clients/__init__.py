"""Guards a run at its model calls, for agents whose tools Loopwatch can't wrap."""
