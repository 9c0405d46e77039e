"""Typed answers that the pages and the API share. They only read, and know nothing of HTTP or HTML."""
