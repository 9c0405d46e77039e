"""Keeps one message in Slack for each problem, with later news in its thread."""
