"""Stand-ins for the OpenAI Agents SDK's objects, which leave the program's own as they are."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any


class InvokerProxy:
    """A proxy for a tool's `on_invoke_tool`.

    The SDK reads that object's class to decide if a call needs approval, and its signature to pick a context.
    """

    def __init__(self, inner: Any, around: Callable[[Any, Any, str], Awaitable[Any]]) -> None:
        self.__wrapped__, self._around = inner, around

    def __call__(self, context: Any, arguments: str) -> Awaitable[Any]:
        return self._around(self.__wrapped__, context, arguments)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__wrapped__", "_around"):
            return object.__getattribute__(self, name)
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class MappedList(list[Any]):
    """A view of another list, with a function applied to each item. Changes are made to that list too."""

    def __init__(self, source: list[Any], show: Callable[[Any], Any]) -> None:
        super().__init__(map(show, source))
        self._source = source

    def append(self, item: Any) -> None:
        self.insert(len(self), item)

    def extend(self, items: Iterable[Any]) -> None:
        for item in list(items):
            self.append(item)

    def insert(self, index: Any, item: Any) -> None:
        self._source.insert(index, item)
        super().insert(index, item)

    def pop(self, index: Any = -1) -> Any:
        self._source.pop(index)
        return super().pop(index)

    def remove(self, item: Any) -> None:
        self.pop(self.index(item))

    def clear(self) -> None:
        self._source.clear()
        super().clear()

    def __setitem__(self, index: Any, item: Any) -> None:
        super().__setitem__(index, item)
        self._source[index] = self[index]

    def __delitem__(self, index: Any) -> None:
        del self._source[index]
        super().__delitem__(index)
