"""What goes wrong with a store."""


class StoreError(Exception):
    """The store can't do this now. The message is one line and holds no secret."""
