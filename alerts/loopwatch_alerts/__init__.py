"""From runs to people: rules and their causes, the engine, the outbox and channels."""
