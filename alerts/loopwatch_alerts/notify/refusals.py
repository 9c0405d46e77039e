"""What becomes of the deliveries of a message that a channel did not accept. None is ever dropped."""

from msgspec.structs import replace

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.notify.channels.channel import DeliveryError
from loopwatch_alerts.store.deliveries import Delivery, State

MAX_BACKOFF = 300
ATTEMPTS_BEFORE_SPLIT = 5  # after a temporary error; they take 15 seconds


def message_id_of(deliveries: list[Delivery]) -> str:
    return f"msg_{stable_id(*sorted(delivery.id for delivery in deliveries))}"


def should_split(deliveries: list[Delivery], error: DeliveryError, may_split_on_doubt: bool) -> bool:
    """Whether the message may be too large, or one alert in it may be at fault."""
    keeps_failing = may_split_on_doubt and deliveries[0].attempts + 1 >= ATTEMPTS_BEFORE_SPLIT
    return len(deliveries) > 1 and error.may_be_the_message and (error.permanent or keeps_failing)


def halved(deliveries: list[Delivery], error: DeliveryError, now: float) -> list[Delivery]:
    """Each half is a message of its own. After a refusal they go first, so the alert at fault is soon found."""
    middle = len(deliveries) // 2
    next_attempt = 0.0 if error.permanent else now + backoff(ATTEMPTS_BEFORE_SPLIT)
    return [
        replace(delivery, message_id=message_id, updated=now, next_attempt=next_attempt)
        for half in (deliveries[:middle], deliveries[middle:])
        for message_id in [message_id_of(half)]
        for delivery in half
    ]


def postponed(deliveries: list[Delivery], message_id: str, error: DeliveryError, now: float) -> list[Delivery]:
    attempts = deliveries[0].attempts + 1
    state: State = "failed" if error.permanent else "pending"
    next_attempt = now + max(error.retry_after or 0, backoff(attempts))
    outcome = {"attempts": attempts, "next_attempt": next_attempt, "message_id": message_id, "error": str(error)}
    return [replace(delivery, state=state, updated=now, **outcome) for delivery in deliveries]


def backoff(attempts: int) -> float:
    return min(2.0 ** min(attempts - 1, 20), MAX_BACKOFF)
