"""One run, made readable: its waterfall, one span's details, and an alert's evidence."""
