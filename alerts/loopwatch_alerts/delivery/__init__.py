"""From an alert to its channels: routing, grouping and retries."""
