"""From an alert to people: routes, the outbox, couriers and channels."""
