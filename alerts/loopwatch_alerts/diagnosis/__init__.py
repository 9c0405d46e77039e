"""What went wrong in one run: clues from its facts, and the content behind each."""
