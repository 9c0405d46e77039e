"""Finds the model's request behind a tool execution. The span processor and the server both use it."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import differ

MOST_OPEN_RESPONSES = 32  # for each scope; only agents that run side by side leave more than one


class Asked(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def call_id(self) -> str: ...
    @property
    def args_hash(self) -> str | None: ...


R = TypeVar("R", bound=Asked)


class _Response(Struct, Generic[R], eq=False):
    parent: Hashable
    start: int
    end: int
    requests: Sequence[R] | None
    unclaimed: list[R]

    def matching(self, name: str, call_id: str, *, unclaimed: bool) -> list[R]:
        return [
            request
            for request in (self.unclaimed if unclaimed else self.requests or ())
            if request.name == name and (not call_id or not request.call_id or request.call_id == call_id)
        ]

    def pick(self, name: str, call_id: str, own_hash: str | None) -> R | None:
        waiting = self.matching(name, call_id, unclaimed=True)
        if waiting:
            # A framework may fill in defaults, so unequal arguments don't rule a request out.
            return next((request for request in waiting if own_hash and request.args_hash == own_hash), waiting[0])
        again = [each for each in self.matching(name, call_id, unclaimed=False) if not differ(each.args_hash, own_hash)]
        return again[-1] if len({request.args_hash for request in again}) == 1 else None

    def claim(self, request: R | None) -> R | None:
        if request is not None:
            self.unclaimed = [other for other in self.unclaimed if other is not request]
        return request


class Linker(Generic[R]):
    """Feed it in time order: `offer` when a model call ends, `claim` when a tool starts.

    A random call id finds its request in any scope. Any other id is looked up in the scope's latest response.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        self._by_id: OrderedDict[tuple[str, str], _Response[R]] = OrderedDict()
        self._by_scope: OrderedDict[Hashable, list[_Response[R]]] = OrderedDict()

    def offer(self, scope: Hashable, parent: Hashable, start: int, end: int, requests: Sequence[R] | None) -> None:
        """`requests` is None when the output can't be seen. Earlier requests must not stand in for those."""
        if requests is not None and not requests:
            return
        response = _Response(parent, start, end, requests, list(requests or ()))
        still_open = [
            earlier
            for earlier in self._by_scope.pop(scope, ())
            if earlier.unclaimed and (earlier.parent != parent or earlier.end > start)
        ]
        self._by_scope[scope] = [*still_open[-MOST_OPEN_RESPONSES:], response]
        for request in requests or ():
            if is_random(request.call_id, request.name):
                self._by_id[request.call_id, request.name] = response
                self._by_id.move_to_end((request.call_id, request.name))
        if self._capacity:
            while len(self._by_id) > self._capacity:
                self._by_id.popitem(last=False)
            if len(self._by_scope) > self._capacity:
                self._by_scope.popitem(last=False)

    def claim(self, scope: Hashable, parent: Hashable, name: str, call_id: str, own_hash: str | None) -> R | None:
        """The request that this execution answers, or None when there is none or it is ambiguous."""
        if call_id and (response := self._by_id.get((call_id, name))):
            if len(waiting := response.unclaimed) == 1 and waiting[0].call_id == call_id and waiting[0].name == name:
                return waiting.pop()  # the usual case
            return response.claim(response.pick(name, call_id, own_hash))
        responses = self._by_scope.get(scope)
        if not responses:
            return None
        asking = [response for response in responses if response.matching(name, call_id, unclaimed=True)]
        beside = [response for response in responses if response.parent == parent]
        if responses[-1].requests is None:
            # A second instrumentor's span of the same call may be the blind one.
            asking = [response for response in asking if response.end >= responses[-1].start]
        candidates = [response for response in asking if response in beside] or beside[-1:] or asking or responses[-1:]
        latest = candidates[-1]
        picks = [(each, each.pick(name, call_id, own_hash)) for each in candidates if each.end >= latest.start]
        exact = [pair for pair in picks if own_hash and pair[1] and pair[1].args_hash == own_hash]
        picks = exact or picks
        if not picks or len({request and request.args_hash for _, request in picks}) > 1:
            return None
        response, request = picks[0]
        return response.claim(request)
