"""Rules that run on a schedule, over the store."""
