"""One run, made readable: its waterfall, one span's details, an alert's evidence, and the download."""
