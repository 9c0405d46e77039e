"""From spans to runs: dialects, hashing, linking, the span processor, OTLP, prices and the store."""
