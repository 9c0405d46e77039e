"""Who did what, for actions that leave nothing else behind to carry a name."""

from msgspec import Struct


class Action(Struct, frozen=True):
    at: float
    by: str
    what: str  # never the name of anything that can be erased
    service_digest: int | None = None
