"""Tells large values from small ones, and cuts the large ones into slices that each take under a millisecond."""

import asyncio
import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from decimal import Decimal
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
MAX_SMALL_SIZE = 4096  # about the length of its JSON
ITEM_SIZE = 16  # what a number, or the punctuation around a text, counts for
MAX_GIL_TIME = 0.0005  # seconds. Python itself would make the event loop wait 5 ms.
ITEMS_BETWEEN_CHECKS = 64
SCALARS = frozenset({int, float, Decimal, bool, type(None)})
CODE = (type, FunctionType, MethodType, ModuleType)
BINARY = (bytes, bytearray, memoryview)
# Raised for a value that holds itself, is nested very deeply, or has keys that JSON can't have. It is then read whole.
CANT_BE_SLICED = (ValueError, TypeError, RecursionError)

_last_yield = 0.0


def yield_gil() -> None:
    """Lets other threads run, if this one has worked for a while. On an event loop's thread that would help nobody."""
    global _last_yield
    if time.monotonic() - _last_yield > MAX_GIL_TIME and not is_on_event_loop():
        time.sleep(0)
        _last_yield = time.monotonic()


def is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def off_the_loop(work: Callable[[], T]) -> T:
    """The work is done even if this task is cancelled before a thread takes it up. Under Trio it is done in place."""
    if not is_on_event_loop():
        return work()
    return await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, copy_context().run, work))


def paced(items: Iterable[T]) -> Iterator[T]:
    """For a loop that does little with each of many items."""
    for count, item in enumerate(items, 1):
        if not count % ITEMS_BETWEEN_CHECKS:
            yield_gil()
        yield item


def is_large(value: Any) -> bool:
    try:
        return _size(value) > MAX_SMALL_SIZE
    except Exception:  # the application's own code, or a container that another thread is changing
        return False


def _size(value: Any) -> int:
    """Counting stops soon after `MAX_SMALL_SIZE`, so it is quick for any value, and ends for one that holds itself."""
    size, waiting = 0, [value]
    while waiting and size <= MAX_SMALL_SIZE:
        part = waiting.pop()
        if type(part) in SCALARS:
            continue
        if isinstance(part, str):
            size += len(part)
        elif isinstance(part, dict | list | tuple | set | frozenset):
            size += ITEM_SIZE * len(part)
            if size <= MAX_SMALL_SIZE:
                waiting += [*part, *part.values()] if isinstance(part, dict) else part
        elif not isinstance(part, CODE):
            size += max(sys.getsizeof(part, 0), part.nbytes if isinstance(part, memoryview) else 0)
            waiting.append(_declared_fields(part) or getattr(part, "__dict__", None))
    return size


def batches(items: Iterable[T]) -> Iterator[tuple[list[T], bool]]:
    """Runs of small items, and each large item alone, in their order. With each comes whether it is a large item."""
    batch: list[T] = []
    batch_size = 0
    for item in items:
        size = 0 if type(item) in SCALARS else _size(item)
        if batch and batch_size + size > MAX_SMALL_SIZE:
            yield batch, False
            yield_gil()
            batch, batch_size = [], 0
        if size > MAX_SMALL_SIZE:
            yield_gil()
            yield [item], True
        else:
            batch.append(item)
            batch_size += size + ITEM_SIZE
    if batch:
        yield batch, False


def slices_of(text: str, length: int = 4 * MAX_SMALL_SIZE) -> Iterator[str]:
    for start in range(0, len(text), length):
        yield text[start : start + length]
        yield_gil()


def opened(value: Any) -> Any:
    """A dataclass, struct or Pydantic model as a dict of its fields, which can be sliced. Any other value as it is."""
    if hasattr(type(value), "model_fields") and hasattr(value, "model_dump"):
        return _opened_model(value)
    return _declared_fields(value) or value


def _declared_fields(value: Any) -> dict[str, Any]:
    if isinstance(value, msgspec.Struct):
        return {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _opened_model(model: Any) -> Any:
    """Pydantic dumps the small fields. A model with serialisers of its own stays closed, since they may hide data."""
    kind = type(model)
    decorators = getattr(kind, "__pydantic_decorators__", None)
    if decorators is None or decorators.field_serializers or decorators.model_serializers:
        return model
    if kind.__pydantic_root_model__:
        return opened(model.root)
    fields = kind.model_fields
    shown = {name: getattr(model, name, None) for name, field in fields.items() if not field.exclude}
    # Pydantic has a form of its own for bytes, and a field's metadata may hold a serialiser.
    large = {
        name
        for name, value in shown.items()
        if is_large(value) and not (isinstance(value, BINARY) or fields[name].metadata)
    }
    return shown | model.model_dump(mode="json", exclude=large) if large else model
