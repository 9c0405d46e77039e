"""Finds the model's request behind a tool execution. The span processor and the server both use it.

Say that a response asks for `search(q=1)` and `search(q=2)`, both with an empty call id, and three `search` spans
start. The first shows the arguments q=2, so it claims that request. The second shows none, and claims the earliest
request that is left, q=1. The third shows none either and could be a second run of both, so it is linked to neither.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import scheme

MAX_OPEN_RESPONSES = 32  # for each scope; only agents that run side by side leave more than one


class Linkable(Protocol):
    """What the linker needs to know of a request."""

    @property
    def name(self) -> str: ...
    @property
    def call_id(self) -> str: ...
    @property
    def args_hash(self) -> str | None: ...


R = TypeVar("R", bound=Linkable)


class _Positions:
    """Where a response lists the requests of one tool, or of one tool and call id."""

    def __init__(self) -> None:
        # Under each hash, and all of them under None. Claimed positions are dropped when they reach the front.
        self._queues: dict[str | None, deque[int]] = defaultdict(deque)
        self._hash_at: dict[int, str | None] = {}
        # By scheme and hash: heaps of negated positions, so the last is on top.
        self._heaps: dict[str | None, dict[str | None, list[int]]] = defaultdict(dict)

    def add(self, position: int, args_hash: str | None) -> None:
        for key in {None, args_hash}:
            self._queues[key].append(position)
        self._record(position, args_hash)

    def update(self, position: int, args_hash: str | None) -> None:
        if (old := self._hash_at[position]) != args_hash:
            self._record(position, args_hash)
            heaps = self._heaps[old and scheme(old)]
            while heaps[old] and self._hash_at[-heaps[old][0]] != old:
                heappop(heaps[old])
            if not heaps[old]:
                del heaps[old]

    def _record(self, position: int, args_hash: str | None) -> None:
        self._hash_at[position] = args_hash
        heappush(self._heaps[args_hash and scheme(args_hash)].setdefault(args_hash, []), -position)

    def first(self, claimed: bytearray, args_hash: str | None) -> int | None:
        queue = self._queues.get(args_hash)
        while queue and claimed[queue[0]]:
            queue.popleft()
        return queue[0] if queue else None

    def not_differing_from(self, args_hash: str | None) -> Iterator[tuple[str | None, int]]:
        """Each hash that may stand for the same arguments, with its last position."""
        for its_scheme, heaps in self._heaps.items():
            if args_hash is None or its_scheme != scheme(args_hash):
                yield from ((its_hash, -heap[0]) for its_hash, heap in heaps.items())
            elif args_hash in heaps:
                yield args_hash, -heaps[args_hash][0]


class _Response(Struct, Generic[R], eq=False, gc=False):
    """The tool requests of one model response, and which of them have run."""

    parent: Hashable
    start: int
    end: int
    is_seen: bool
    requests: Sequence[R]
    claimed: bytearray  # a flag for each request
    unclaimed: int
    # By tool and call id, where None is any id. Built on first use: most responses hold one request and need none.
    index: dict[tuple[str, str | None], _Positions] | None = None
    last_claimed: int | None = None

    def first_unclaimed(self, name: str, call_id: str, args_hash: str | None = None) -> int | None:
        firsts = [positions.first(self.claimed, args_hash) for positions in self._matching(name, call_id)]
        return min((position for position in firsts if position is not None), default=None)

    def pick(self, name: str, call_id: str, own_hash: str | None) -> int | None:
        if len(self.requests) == 1 and self.unclaimed:
            only = self.requests[0]
            return 0 if only.name == name and (only.call_id == call_id or not only.call_id or not call_id) else None
        # A framework may fill in defaults, so unequal arguments don't rule an unclaimed request out.
        for args_hash in (own_hash, None):
            if (position := self.first_unclaimed(name, call_id, args_hash)) is not None:
                return position
        return self._run_again(name, call_id, own_hash)

    def claim(self, position: int | None) -> R | None:
        if position is None:
            return None
        self.unclaimed -= not self.claimed[position]
        self.claimed[position], self.last_claimed = True, position
        return self.requests[position]

    def _run_again(self, name: str, call_id: str, own_hash: str | None) -> int | None:
        """The last claimed request that fits, provided that all that fit have the same arguments."""
        last: dict[str | None, int] = {}
        for positions in self._matching(name, call_id):
            for args_hash, position in positions.not_differing_from(own_hash):
                last[args_hash] = max(position, last.get(args_hash, 0))
                if len(last) > 1:
                    return None
        return max(last.values(), default=None)

    def _matching(self, name: str, call_id: str) -> list[_Positions]:
        """An empty id, on the request or on the execution, matches any other."""
        if self.index is None:
            self.index = defaultdict(_Positions)
            for position, request in enumerate(self.requests):
                for its_id in (request.call_id, None):
                    self.index[request.name, its_id].add(position, request.args_hash)
        elif self.last_claimed is not None:
            request = self.requests[self.last_claimed]
            for its_id in (request.call_id, None):
                self.index[request.name, its_id].update(self.last_claimed, request.args_hash)
        keys: list[tuple[str, str | None]] = [(name, call_id), (name, "")] if call_id else [(name, None)]
        return [self.index[key] for key in keys if key in self.index]


class Linker(Generic[R]):
    """Feed it in time order: `offer` when a model call ends, `claim` when a tool starts.

    A random call id finds its request in any scope. Any other id is looked up in the scope's open responses.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._capacity = capacity
        # Not cachetools: this runs in the agent's process, where its LRUCache takes 2.0 µs an entry against 0.6.
        self._by_id: OrderedDict[tuple[str, str], _Response[R]] = OrderedDict()
        self._by_scope: OrderedDict[Hashable, list[_Response[R]]] = OrderedDict()

    def offer(self, scope: Hashable, parent: Hashable, start: int, end: int, requests: Sequence[R] | None) -> None:
        """`requests` is None when the output can't be seen. Earlier requests must not stand in for those."""
        if requests is not None and not requests:
            return
        listed = tuple(requests or ())
        response = _Response(parent, start, end, requests is not None, listed, bytearray(len(listed)), len(listed))
        still_open = []
        for earlier in self._by_scope.pop(scope, ()):
            if earlier.unclaimed and (earlier.parent != parent or earlier.end > start):
                still_open.append(earlier)
        self._by_scope[scope] = [*still_open[-MAX_OPEN_RESPONSES:], response]
        for request in listed:
            if is_random(request.call_id, request.name):
                self._by_id[key := (request.call_id, request.name)] = response
                self._by_id.move_to_end(key)
        if self._capacity:
            while len(self._by_id) > self._capacity:
                self._by_id.popitem(last=False)
            if len(self._by_scope) > self._capacity:
                self._by_scope.popitem(last=False)

    def claim(self, scope: Hashable, parent: Hashable, name: str, call_id: str, own_hash: str | None) -> R | None:
        """The request that this execution answers, or None when there is none or it is ambiguous.

        Until its next claim, the caller may correct the request's hash to that of the arguments that really ran.
        """
        if call_id and (response := self._by_id.get((call_id, name))):
            return response.claim(response.pick(name, call_id, own_hash))
        responses = self._by_scope.get(scope)
        if not responses:
            return None
        picks = [
            (reply, reply.pick(name, call_id, own_hash)) for reply in _candidates(responses, parent, name, call_id)
        ]
        hashes = [None if position is None else reply.requests[position].args_hash for reply, position in picks]
        if own_hash and own_hash in hashes:
            response, position = picks[hashes.index(own_hash)]
        elif len(set(hashes)) == 1:
            response, position = picks[0]
        else:
            return None
        return response.claim(position)


def _candidates(responses: list[_Response[R]], parent: Hashable, name: str, call_id: str) -> list[_Response[R]]:
    """Responses under the execution's own parent come first, and then those that still wait for such a call."""
    if len(responses) > 1:
        waiting = [reply for reply in responses if reply.first_unclaimed(name, call_id) is not None]
        siblings = [reply for reply in responses if reply.parent == parent]
        if not responses[-1].is_seen:
            # The span whose output can't be seen may be a second instrumentor's span of the same call.
            waiting = [reply for reply in waiting if reply.end >= responses[-1].start]
        responses = [reply for reply in waiting if reply.parent == parent] or siblings[-1:] or waiting or responses[-1:]
    return [reply for reply in responses if reply.end >= responses[-1].start]
