"""The model clients and frameworks whose tracing `instrument()` turns on."""
