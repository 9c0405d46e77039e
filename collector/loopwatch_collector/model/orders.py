"""What a server tells the guards of a service. The ingest token may read it, so it names no run or customer.

    GET /v1/orders?service=NAME&known=VERSION&wait=SECONDS&changes=1

answers with `Orders` as soon as their version is not `known`, and otherwise with 304 after `wait`. With `changes`, the
answer may hold only what has changed since `known`. Guards of 0.2.0 don't ask for that, and get the whole list.

    POST /v1/orders    {"NAME": "VERSION", …}

is for a gateway with many services. It answers at once, with the changes of each service whose version differs.
"""

from hashlib import blake2b
from typing import Literal

from msgspec import Struct

ORDERS_PATH = "/v1/orders"
MAX_WAIT = 50  # seconds; proxies commonly cut a request at 60
MAX_POLLED_SERVICES = 2000  # in one request; a server keeps the orders of twice as many ready

# The kinds of id that a stop can name. A guard's run may span several traces, and go on in another worker.
GUARDED_RUN, CALL = "run", "call"


class Order(Struct, frozen=True, omit_defaults=True):
    id: str
    kind: Literal["stop", "pause", "budget"]
    reason: str  # for the run's final answer, which an end user may read: no names and no amounts
    keys: tuple[str, ...] = ()  # of a stop's ids, or of a budget's subjects; a pause has none and covers all
    attribute: str = ""  # what a budget's subjects are values of, as `spend_by` gives it
    environment: str = ""  # empty for all
    seconds_left: float | None = None  # from the answer on, since the two clocks may differ; None until withdrawn


class Orders(Struct, frozen=True, omit_defaults=True):
    """All of a service's orders. With `since`, only those that were added or changed after that version."""

    version: str
    orders: tuple[Order, ...]
    since: str = ""
    removed: tuple[str, ...] = ()  # ids of the orders that were withdrawn, or expired, after `since`


def key_of(kind: str, value: str) -> str:
    """`kind` is a kind of id, or a budget's attribute. It has no secret: see `Seal.subject_key`."""
    return blake2b(f"{kind}\0{value}".encode(errors="replace"), digest_size=10, person=b"loopwatch order").hexdigest()
