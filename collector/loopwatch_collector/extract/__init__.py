"""From one span to its facts: dialects, messages and outcomes."""
