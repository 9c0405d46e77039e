"""The activity log, for actions that are not recorded in a problem's or an alert's history."""

from msgspec import Struct


class ActivityEntry(Struct, frozen=True):
    """One entry of the activity log: who did what, and when."""

    at: float
    by: str
    what: str  # holds no name that erasure might have to remove
    service_digest: int | None = None
    silence_id: str = ""  # these two are looked up when the entry is shown
    alert_id: str = ""
