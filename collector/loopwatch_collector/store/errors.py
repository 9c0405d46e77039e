"""What goes wrong with a store."""


class StoreError(Exception):
    """The store can't do this now. The message is one line and holds no secret."""


class InsertTooLarge(StoreError):
    def __init__(self, size: int) -> None:
        super().__init__(f"a proxy in front of ClickHouse refuses a request of {size:,} bytes; raise its limit")
