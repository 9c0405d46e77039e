"""Runs the rules over recorded spans, with no server, for `loopwatch check` and the pytest fixture."""
