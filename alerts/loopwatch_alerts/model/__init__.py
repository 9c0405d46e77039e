"""Data types for alerts, problems, silences and orders, and the parsing and formatting of amounts and times."""
