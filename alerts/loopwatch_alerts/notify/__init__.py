"""From an alert to people: routes, the outbox, senders and channels."""
