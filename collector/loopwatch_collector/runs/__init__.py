"""From facts, in any order and with any repeats, to runs with their prices and blind spots."""
