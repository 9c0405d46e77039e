"""Calls that return before their work is done, with a coroutine or a generator. Their result is what that gives."""

import inspect
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import ExitStack, aclosing, closing
from typing import Any

from loopwatch.guard.attempt import Attempt
from loopwatch.guard.current import staying_in_run
from loopwatch.guard.values import copy_of

MOST_ITEMS = 1000  # a longer stream isn't kept, and equals no other


def is_deferred(result: Any) -> bool:
    return inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)


def finish(result: Any, attempt: Attempt, ending: ExitStack) -> Any:
    """`ending` closes the attempt. A result that is still to come takes it along."""
    if is_deferred(result):
        attempt.defer()
    if inspect.iscoroutine(result):
        return _await(result, attempt, ending.pop_all())
    if inspect.isgenerator(result):
        return _relay(result, attempt, ending.pop_all())
    if inspect.isasyncgen(result):
        return _relay_async(result, attempt, ending.pop_all())
    return attempt.finish(result)


def form_of(result: Any) -> Callable[[Any], Any]:
    """Gives the guard's answer the form of this result, since the caller will await it or iterate over it."""

    def items_of(answer: Any) -> list[Any]:
        return answer if isinstance(answer, list) else [answer]

    async def awaited(answer: Any) -> Any:
        return answer

    async def streamed(answer: Any) -> AsyncGenerator[Any, None]:
        for item in items_of(answer):
            yield item

    if inspect.iscoroutine(result):
        return awaited
    if inspect.isgenerator(result):
        return lambda answer: (each for each in items_of(answer))
    return streamed if inspect.isasyncgen(result) else lambda answer: answer


async def _await(source: Awaitable[Any], attempt: Attempt, ending: ExitStack) -> Any:
    with ending, staying_in_run():
        return attempt.finish(await source)


def _relay(source: Generator[Any, Any, Any], attempt: Attempt, ending: ExitStack) -> Generator[Any, Any, Any]:
    items: list[Any] = []
    step: Callable[[Any], Any] = source.send
    given = None
    with ending, closing(source):
        while True:
            try:
                item = step(given)
            except StopIteration as end:
                attempt.finish(items if end.value is None else [*items, end.value])
                return end.value
            _keep(items, item)
            try:
                step, given = source.send, (yield item)
            except GeneratorExit:
                attempt.finish(items)
                raise
            except BaseException as error:
                step, given = source.throw, error


async def _relay_async(
    source: AsyncGenerator[Any, Any], attempt: Attempt, ending: ExitStack
) -> AsyncGenerator[Any, Any]:
    items: list[Any] = []
    step: Callable[[Any], Awaitable[Any]] = source.asend
    given = None
    with ending:
        async with aclosing(source):
            while True:
                try:
                    item = await step(given)
                except StopAsyncIteration:
                    attempt.finish(items)
                    return
                _keep(items, item)
                try:
                    step, given = source.asend, (yield item)
                except GeneratorExit:
                    attempt.finish(items)
                    raise
                except BaseException as error:
                    step, given = source.athrow, error


def _keep(items: list[Any], item: Any) -> None:
    if len(items) <= MOST_ITEMS:
        items.append(copy_of(item) if len(items) < MOST_ITEMS else uuid.uuid4().hex)
