"""Runs another package's async methods inside a scope, in every subclass of a class."""

import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol

import wrapt


class MethodScope(Protocol):
    """A context manager around one call of a method.

    A stream enters it again for each item. So it is never active in the code that reads the stream, and the items may
    be read from different tasks.
    """

    def __enter__(self) -> None: ...

    def __exit__(self, *details: object) -> None: ...

    def close(self, error: BaseException | None = None) -> None:
        """Ends the call. May be called more than once."""


MakeScope = Callable[..., MethodScope]  # from the method's `self` and arguments


def scope_methods(base: Any, make_scope: MakeScope, coroutine: str = "", stream: str = "") -> None:
    """Wraps the methods named `coroutine` and `stream` in every subclass of `base`, also in those defined later."""

    def wrap(kind: type) -> None:
        for name, scoped in ((coroutine, _scoped_coroutine), (stream, _scoped_stream)):
            if inspect.isfunction(method := vars(kind).get(name)):
                setattr(kind, name, scoped(method, make_scope))

    def init_subclass(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        wrap(kind)

    for kind in _with_subclasses(base):
        wrap(kind)
    base.__init_subclass__ = classmethod(init_subclass)


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _scoped_coroutine(method: Callable[..., Any], make_scope: MakeScope) -> Callable[..., Any]:
    @functools.wraps(method)
    async def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = make_scope(self, *args, **kwargs)
        result = await _within(scope, functools.partial(method, self, *args, **kwargs))
        scope.close()
        return result

    return scoped if inspect.iscoroutinefunction(method) else method


def _scoped_stream(method: Callable[..., Any], make_scope: MakeScope) -> Callable[..., Any]:
    @functools.wraps(method)
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        stream = method(self, *args, **kwargs)
        return _ScopedStream(stream, make_scope(self, *args, **kwargs)) if inspect.isasyncgen(stream) else stream

    return scoped


async def _within(scope: MethodScope, step: Callable[[], Awaitable[Any]]) -> Any:
    try:
        with scope:
            return await step()
    except BaseException as error:
        scope.close(None if isinstance(error, StopAsyncIteration) else error)
        raise


class _ScopedStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A proxy for an async generator. With a second generator around it, asyncio would close both at once at shutdown
    and log an error."""

    def __init__(self, stream: AsyncGenerator[Any, Any], scope: MethodScope) -> None:
        super().__init__(stream)
        self._self_scope = scope

    def __aiter__(self) -> "_ScopedStream":
        return self

    async def __anext__(self) -> Any:
        return await self.asend(None)

    async def asend(self, value: Any) -> Any:
        return await self._step(functools.partial(self.__wrapped__.asend, value))

    async def athrow(self, *error: Any) -> Any:
        return await self._step(functools.partial(self.__wrapped__.athrow, *error))

    async def aclose(self) -> None:
        await self._step(self.__wrapped__.aclose)
        self._self_scope.close()

    async def _step(self, step: Callable[[], Awaitable[Any]]) -> Any:
        # A second reader gets Python's own refusal, and leaves the scope to the first.
        return await (step() if self.__wrapped__.ag_running else _within(self._self_scope, step))

    def __del__(self) -> None:
        self._self_scope.close()
