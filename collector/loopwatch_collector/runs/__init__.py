"""Assembles the facts of spans, in any order and with any repeats, into runs."""
