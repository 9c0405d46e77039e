"""A run, reduced to what the patterns compare. The rules build this from spans, and the guard from live calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.patterns.tool_names import is_hand_off, is_read_only, is_sleep
from loopwatch_collector.identity.hashing import without_fields
from loopwatch_collector.model.facts import Arguments, Outcome, Speech, UserText


@dataclass(frozen=True)
class LoopLimits:
    """How many repetitions of each kind make a loop. docs/rules/tool_loop.md describes them."""

    repeats: int = 3  # twice is a double check
    rounds: int = 3
    scattered: int = 5
    same_error: int = 4  # three tries is how a model finds the right arguments
    failures: int = 5
    invalid: int = 3
    attempts: int = 3
    patience: int = 20


@dataclass(slots=True, eq=False)
class ToolStep:
    """One tool call, reduced to what is compared."""

    tool: str
    arguments: str | None  # their hash; None if unknown, which matches no other call
    outcome: Outcome | None
    turn: int
    limits: LoopLimits
    writes: bool = False
    polls: bool = False
    sleeps: bool = False
    never_ran: bool = False
    futile_attempts: int = 0  # executions in a row that failed with a permanent error
    looks: bool = False  # its name says that it changes nothing
    hands_off: bool = False
    wording: Arguments | None = None

    @classmethod
    def of(
        cls,
        tool: str,
        arguments: Arguments | None,
        turn: int,
        limits: LoopLimits,
        *,
        writes: bool,
        polls: bool,
        ignored: Collection[str] = (),
    ) -> "ToolStep":
        """A call with no outcome yet. `ignored` are fields of its arguments."""
        hands_off = is_hand_off(tool, arguments)
        step = cls(tool, without_fields(arguments, ignored) if arguments else None, None, turn, limits)
        only_reads = bool(arguments and arguments.only_reads)
        step.writes, step.polls = writes and not (hands_off or only_reads), polls
        step.looks = only_reads or is_read_only(tool)
        step.sleeps = is_sleep(tool) or bool(arguments and arguments.sleeps)
        step.hands_off, step.wording = hands_off, arguments
        return step

    @property
    def call(self) -> tuple[str, str] | None:
        return (self.tool, self.arguments) if self.arguments else None

    @property
    def result(self) -> str | None:
        return self.outcome.stable_hash if self.outcome else None

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.failed

    @property
    def has_error(self) -> bool:
        """It failed, and said more than an exit status."""
        return self.outcome is not None and self.outcome.failed and not self.outcome.is_bare

    @property
    def only_acknowledged(self) -> bool:
        """The call did something, but its result is a bare "ok" that doesn't show what."""
        return self.outcome is not None and self.outcome.is_bare and not (self.failed or self.looks or self.writes)

    @property
    def unrecorded(self) -> bool:
        return self.outcome is not None and self.outcome.unrecorded

    @property
    def changed_something(self) -> bool:
        return self.writes and not self.failed


@dataclass(slots=True, eq=False)
class ModelStep:
    """One model call, with the tool calls that it asked for."""

    agent: str = ""
    steps: list[ToolStep] = field(default_factory=list)
    heard: UserText | None = None  # the user message at the end of its prompt
    said: Speech | None = None  # the text of its response
    opens_task: bool = False
    prompt_size: int | None = None  # in messages; None when the prompt can't be seen


def actions(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """The calls that may have changed state: writes, and new calls that are not plainly reads.

    A shell or a browser can change anything, whatever its name. Of the commands `sed test mv test`, all but the last
    are actions.
    """
    found, seen = set(), set()
    for step in steps:
        is_new = step.call is None or step.call not in seen
        if step.changed_something or (is_new and not (step.looks or step.sleeps or step.failed)):
            found.add(step)
        seen.add(step.call)
    return found


def waiting(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """The calls that wait for something: they say so, the settings say so, or a sleep is next to them.

    In `a b z c d` they are b, z and c. A write never waits unless the settings say so.
    """
    sleeps = {index for index, step in enumerate(steps) if step.sleeps}
    return {
        step
        for index, step in enumerate(steps)
        if step.polls
        or index in sleeps
        or (not step.writes and step.outcome and step.outcome.waiting)
        or (not step.writes and (index - 1 in sleeps or index + 1 in sleeps))
    }
