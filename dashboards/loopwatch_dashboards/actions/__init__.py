"""What a person can change or set off. Like the queries, these know nothing of HTTP or HTML."""
