"""The settings file and the LOOPWATCH_* variables."""
