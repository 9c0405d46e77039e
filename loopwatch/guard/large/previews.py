"""The beginning of a large value, in the same shape."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from loopwatch.guard.large.json_reader import UnparsedItems
from loopwatch.guard.large.json_writer import json_key
from loopwatch.guard.large.slices import BINARY, is_large, opened, paced, yield_gil
from loopwatch_collector.extract.outcomes import says_wait

MAX_FIELDS = 200
MIN_ITEMS = 11  # with fewer, a list could be taken for the parts of one message
MIN_LENGTH = 500  # an error or a wait shows in the first 400 characters
_NAME = re.compile(r"[A-Za-z_]{1,40}")  # such as "status", as opposed to an id in a table


def preview_of(value: Any, convert: Callable[[Any], Any], length: int = MIN_LENGTH) -> Any:
    """JSON values whose text begins as the value's does, for at least `length` characters.

    A dict keeps those later fields too, each cut short, that may say that the call has failed or must wait.
    """
    if not is_large(value):
        return convert(value)
    yield_gil()
    if isinstance(value := opened(value), (str, *BINARY)):
        return convert(value[:length])
    if isinstance(value, dict):
        remaining = paced(value.items())
        fields = list(islice(remaining, max(MAX_FIELDS, length // 4)))
        fields += islice((field for field in remaining if _may_give_status(*field, convert)), MAX_FIELDS)
        return {json_key(key, convert): preview_of(item, convert, length) for key, item in fields}
    if not isinstance(value, list | tuple | set | frozenset):
        return preview_of(convert(value), convert, length)
    items: list[Any] = []
    for item in value:
        if isinstance(item, UnparsedItems) or (length <= 0 and len(items) >= MIN_ITEMS):
            break
        items.append(preview_of(item, convert, max(length, MIN_LENGTH)) if length > 0 or len(value) < MIN_ITEMS else 0)
        length -= len(repr(items[-1])) // 2 + 1  # `repr` may be longer than JSON
    return items


def _may_give_status(key: Any, value: Any, convert: Callable[[Any], Any]) -> bool:
    return bool(_NAME.fullmatch(str(key))) or says_wait({str(key): preview_of(value, convert)})
