"""A guard for each of the runs that one agent object serves at the same time."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from loopwatch.guard.guard import Guard

REMEMBERED_RUNS = 2000


class Guards:
    def __init__(self, template: Guard | None) -> None:
        self._template = template or Guard()
        self._by_run: OrderedDict[Hashable, Guard] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, run: Hashable) -> Guard:
        with self._lock:
            self._by_run[run] = guard = self._by_run.pop(run, None) or self._template.fresh()
            if len(self._by_run) > REMEMBERED_RUNS:
                self._by_run.popitem(last=False)
            return guard

    def forget(self, run: Hashable) -> None:
        self._by_run.pop(run, None)  # with no lock: a finalizer can call this from inside `of`
