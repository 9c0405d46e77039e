"""A problem's message in Slack, which is kept up to date, and the replies under it."""

from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.problems import ProblemSize

ButtonAction = Literal["acknowledge", "resolve", "reopen", "silence", "end_silence", "stop", "pause", "resume"]


class MessageRef(Struct, frozen=True):
    """Identifies a message to Slack."""

    channel: str
    ts: str


class Fingerprint(Struct, frozen=True):
    """Changes whenever what a problem's message should say may have changed."""

    alerts: int = 0  # and their stops; 0 for a problem with no stored alert
    handling: str = ""  # what people did: its history, its silences, and a pause of its service


class Announcement(Struct, frozen=True):
    """What the channel knew when it last heard of a problem. A reply is seen only by those who open its thread."""

    at: float = 0.0
    size: ProblemSize = ProblemSize()
    costliest_run_usd: float = 0.0


class Thread(Struct, frozen=True, kw_only=True):
    """It holds no name or text, so erasure has nothing to remove from it."""

    message: MessageRef
    first_alert_id: str = ""  # the message itself was the news of this one
    announcement: Announcement = Announcement()
    # The rest is what the message shows now.
    alert_id: str = ""
    alert_count: int = 0
    digest: str = ""
    fingerprint: Fingerprint = Fingerprint()
