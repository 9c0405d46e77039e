"""Guards calls that return a coroutine or a generator. Their result is what that finally returns or yields."""

import inspect
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import ExitStack, aclosing, closing
from functools import partial
from typing import Any

from loopwatch.guard.attempt import Attempt
from loopwatch.guard.current import restoring_current_run
from loopwatch.guard.kept_results import size_of
from loopwatch.guard.large.slices import is_large, off_the_loop
from loopwatch.guard.values import copy_of

MAX_ITEMS, MAX_BYTES = 1000, 2**20  # the rest of a longer stream isn't kept, and it equals no other


def is_deferred(result: Any) -> bool:
    return inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)


def finish(result: Any, attempt: Attempt, exit_stack: ExitStack) -> Any:
    """Records the result. A coroutine or generator takes over `exit_stack`, and closes the attempt when it ends."""
    if is_deferred(result):
        attempt.defer()
    if inspect.iscoroutine(result):
        return _await(result, attempt, exit_stack.pop_all())
    if inspect.isgenerator(result):
        return _relay(result, attempt, exit_stack.pop_all())
    if inspect.isasyncgen(result):
        return _relay_async(result, attempt, exit_stack.pop_all())
    return attempt.finish(result)


def refusal_wrapper_for(result: Any) -> Callable[[Any], Any]:
    """A function that makes a refusal awaitable or iterable, if this result or function's result is."""

    async def awaited(answer: Any) -> Any:
        return answer

    async def streamed(answer: Any) -> AsyncGenerator[Any, None]:
        yield answer

    if inspect.iscoroutine(result) or inspect.iscoroutinefunction(result):
        return awaited
    if inspect.isgenerator(result) or inspect.isgeneratorfunction(result):
        return lambda answer: (item for item in [answer])
    return streamed if inspect.isasyncgen(result) or inspect.isasyncgenfunction(result) else lambda answer: answer


async def _await(source: Awaitable[Any], attempt: Attempt, exit_stack: ExitStack) -> Any:
    with exit_stack, restoring_current_run():
        result = attempt.finish(await source)
        await attempt.close_async(exit_stack.pop_all().close)
        return result


def _relay(source: Generator[Any, Any, Any], attempt: Attempt, exit_stack: ExitStack) -> Generator[Any, Any, Any]:
    items = _StreamItems()
    step: Callable[[Any], Any] = source.send
    given = None
    with exit_stack, closing(source):
        while True:
            try:
                item = step(given)
            except StopIteration as end:
                attempt.finish(items.kept if end.value is None else [*items.kept, end.value])
                return end.value
            items.add(item)
            try:
                step, given = source.send, (yield item)
            except GeneratorExit:
                attempt.finish(items.kept)
                raise
            except BaseException as error:
                step, given = source.throw, error


async def _relay_async(
    source: AsyncGenerator[Any, Any], attempt: Attempt, exit_stack: ExitStack
) -> AsyncGenerator[Any, Any]:
    items = _StreamItems()
    step: Callable[[Any], Awaitable[Any]] = source.asend
    given = None
    with exit_stack:
        async with aclosing(source):
            while True:
                try:
                    item = await step(given)
                except StopAsyncIteration:
                    attempt.finish(items.kept)
                    await attempt.close_async(exit_stack.pop_all().close)
                    return
                if is_large(item):
                    await off_the_loop(partial(items.add, item))
                else:
                    items.add(item)
                try:
                    step, given = source.asend, (yield item)
                except GeneratorExit:
                    attempt.finish(items.kept)
                    raise
                except BaseException as error:
                    step, given = source.athrow, error


class _StreamItems:
    """The items that a generator has yielded so far, up to a limit."""

    def __init__(self) -> None:
        self.kept: list[Any] = []
        self._bytes, self._is_cut = 0, False

    def add(self, item: Any) -> None:
        if not self._is_cut:
            self._is_cut = len(self.kept) >= MAX_ITEMS or self._bytes > MAX_BYTES
            self.kept.append(uuid.uuid4().hex if self._is_cut else copy_of(item))
            self._bytes += size_of(item, MAX_BYTES)
