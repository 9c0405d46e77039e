"""Turns any callable into one whose calls pass a guard."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Protocol, TypeVar, cast

from loopwatch.guard import deferred
from loopwatch.guard.attempt import Attempt
from loopwatch.guard.current import restoring_current_run
from loopwatch.guard.values import ValueConverter

F = TypeVar("F", bound=Callable[..., Any])


class CallingRun(Protocol):
    """The part of `Guard` that a decorated function uses."""

    values: ValueConverter

    def raise_if_stopped(self) -> None: ...

    def attempt(self, name: str, arguments: Any) -> Attempt: ...

    async def acall(self, name: str, arguments: Any, run: Callable[[], Awaitable[Any]]) -> Any: ...


def guarded_tool(function: F, calling_run: Callable[[], CallingRun]) -> F:
    inner, bound, bound_by_name = _without_partial(function)
    signature, name = inspect.signature(inner), getattr(inner, "__name__", type(inner).__name__)
    name = getattr(function, "__name__", name)  # a partial may have been given one
    as_result, defers = deferred.refusal_wrapper_for(inner if inspect.isroutine(inner) else type(inner).__call__), False
    keywords = next(
        (parameter.name for parameter in signature.parameters.values() if parameter.kind is parameter.VAR_KEYWORD), ""
    )

    def call(*args: Any, **kwargs: Any) -> tuple[CallingRun, dict[str, Any], Callable[[], Any]]:
        guard = calling_run()
        arguments = dict(signature.bind(*bound, *args, **bound_by_name | kwargs).arguments)
        if arguments.keys().isdisjoint(arguments.get(keywords, ())):  # settings name these like any other argument
            arguments |= arguments.pop(keywords, {})
        if not hasattr(inner, "__name__"):  # an object that is called
            arguments["self"] = inner
        if "self" in arguments:  # a method's object may keep counters, which make no call a new one
            arguments["self"] = guard.values.label(arguments["self"])
        return guard, arguments, lambda: function(*args, **kwargs)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal as_result, defers
        guard, arguments, run = call(*args, **kwargs)
        guard.raise_if_stopped()
        with ExitStack() as exit_stack, restoring_current_run():
            attempt = guard.attempt(name, arguments)
            attempt.waits = not defers  # the first may go on only once this one has returned
            exit_stack.enter_context(attempt)
            if not attempt.may_run:
                return as_result(attempt.answer)
            as_result = deferred.refusal_wrapper_for(result := run())
            defers = deferred.is_deferred(result)
            return deferred.finish(result, attempt, exit_stack)

    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        guard, arguments, run = call(*args, **kwargs)
        return await guard.acall(name, arguments, run)

    wrapper = functools.wraps(function)(guarded_async if inspect.iscoroutinefunction(function) else guarded)
    wrapper.__name__ = name
    return cast(F, wrapper)


def _without_partial(function: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """What a partial has bound counts among the arguments, or two of one function would make the same call."""
    if not isinstance(function, functools.partial):
        return function, (), {}
    inner, bound, bound_by_name = _without_partial(function.func)
    return inner, (*bound, *function.args), bound_by_name | function.keywords
