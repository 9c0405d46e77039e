"""One module for each page. Its API route returns the data, and its page route shows the same data."""
