"""Spans, facts, runs and totals. Types only."""
