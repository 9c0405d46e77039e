"""Calls that run inside each other, as when an agent is another's tool. Each may have a guard of its own."""

from contextvars import ContextVar
from dataclasses import dataclass

from loopwatch_alerts.patterns.progress import rewords
from loopwatch_collector.model.facts import Arguments

RECURSION_NOTICE = (
    "Not run: this task has already been handed down through several agents in nearly the same words. Do the work "
    "yourself, or answer with what you have. Handing it on again ends the run."
)


@dataclass(eq=False)
class NestedCall:
    """A tool call, linked to the call that it runs inside, to detect agents that delegate the same task again and
    again."""

    arguments: Arguments | None
    turn: object  # calls of one turn are side by side, even where they share a context
    parent: "NestedCall | None"
    depth: int  # how many calls, down to this one, hand on nearly the same task
    is_open: bool = False

    @classmethod
    def of(cls, arguments: Arguments | None, turn: object) -> "NestedCall":
        parent = _innermost.get()
        while parent and (not parent.is_open or parent.turn == turn):
            parent = parent.parent
        if parent and parent.arguments and arguments and arguments.words and rewords(arguments, [parent.arguments]):
            return cls(arguments, turn, parent, parent.depth + 1)
        return cls(arguments, turn, parent, 1)

    def open(self) -> None:
        self.is_open = True
        _innermost.set(self)

    def close(self) -> None:
        """The context variable is not reset, since a call may end in another context than it began in."""
        self.is_open = False


_innermost: ContextVar[NestedCall | None] = ContextVar("loopwatch_innermost_call", default=None)
