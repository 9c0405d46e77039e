"""Makes a pytest file from an alert's run."""
