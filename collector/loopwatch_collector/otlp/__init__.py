"""OTLP's two encodings, and files of them."""
