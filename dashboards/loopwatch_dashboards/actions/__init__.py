"""Everything that a user can change. Like the queries, these know nothing of HTTP or HTML."""
