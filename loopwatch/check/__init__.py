"""The rules over spans in hand, with no server: `loopwatch check` and the pytest fixture."""
