"""A run, reduced to what the patterns compare. The rules build this from spans, and the guard from live calls."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from loopwatch_alerts.patterns.tool_names import (
    delegates,
    is_hand_off,
    is_read_only,
    is_sleep,
    keeps_notes,
)
from loopwatch_collector.identity.hashing import name_digest, remarks_in, without_fields
from loopwatch_collector.identity.wording import PATTERN_FIELDS
from loopwatch_collector.model.facts import Arguments, Outcome, Speech, UserText

# In seconds. A call that takes this long has blocked: sooner if it then has little to say.
MIN_QUIET_BLOCK, MIN_BLOCK = 5, 20
_PATTERNS, _VALUES = (
    frozenset(map(name_digest, names)) for names in (PATTERN_FIELDS, ("text", "value", "values", "element"))
)
_PATHS = tuple(map(name_digest, ("path", "file", "file_path", "filePath", "filename")))
MIN_PAUSE, BACK_OFF_FACTOR = 0.9, 1.4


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
    transient: int = 6  # a few retries of a 503 are right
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
    seconds: float = 0  # how long it ran
    pause: float = 0  # seconds since the agent's last result in which neither a model nor a tool was at work
    backs_off: bool = False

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
        step = cls(tool, None, None, turn, limits)
        only_reads = bool(arguments and arguments.only_reads)
        step.writes, step.polls = writes and not (hands_off or only_reads), polls
        step.looks = only_reads or is_read_only(tool)
        step.sleeps = is_sleep(tool) or bool(arguments and arguments.sleeps)
        step.hands_off, step.wording = hands_off, arguments
        if arguments:  # another tool may pass its remark on, as the reason for a refund is
            remarks = remarks_in(arguments) if not step.writes and (step.looks or step.is_command) else ()
            step.arguments = without_fields(arguments, ignored, remarks)
        return step

    def follow(self, before: "ToolStep") -> None:
        """A pause is a back-off after a passing error, or once it has grown. An even pace is only a slow agent."""
        if self.pause >= MIN_PAUSE:
            has_grown = self.pause >= BACK_OFF_FACTOR * before.pause and before.pause >= MIN_PAUSE
            self.backs_off = before.is_transient or has_grown or (before.backs_off and self.call == before.call)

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
    def is_transient(self) -> bool:
        return self.outcome is not None and self.outcome.transient

    @property
    def has_blocked(self) -> bool:
        """It took long to succeed. A search or a sub-agent is slow because it works, and waits for nothing."""
        if not self.outcome or self.failed or self.seconds < (MIN_BLOCK if self.outcome.phrases else MIN_QUIET_BLOCK):
            return False
        return not ((self.looks and self.asks_in_words) or delegates(self.tool))

    @property
    def asks_in_words(self) -> bool:
        return bool(self.wording and self.wording.words and not self.wording.is_program)

    @property
    def is_command(self) -> bool:
        """Its arguments are a shell command or code."""
        return bool(self.wording and (self.wording.is_program or self.wording.inspects is not None))

    @property
    def inspects(self) -> bool:
        """It is a command that only reads, or a search for a pattern."""
        wording = self.wording
        return bool(wording and (wording.inspects or (self.looks and not _PATTERNS.isdisjoint(wording.fields or ()))))

    @property
    def file(self) -> str | None:
        """The digest of the path that it is given."""
        fields = (self.wording and self.wording.fields) or {}
        return next(filter(None, map(fields.get, _PATHS)), None)

    @property
    def enters_a_value(self) -> bool:
        """It fills in a field or ticks a box, which changes little of the page around it."""
        return bool(self.wording and not self.looks and not _VALUES.isdisjoint(self.wording.fields or ()))

    @property
    def is_change(self) -> bool:
        """It is progress on the task, if it is new. A command with no output has probably changed something."""
        is_quiet_command = self.is_command and self.only_acknowledged and not self.inspects
        return (self.changed_something and not keeps_notes(self.tool)) or is_quiet_command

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

    @property
    def was_refused(self) -> bool:
        """Its result says no, without being an error."""
        return self.outcome is not None and self.outcome.declines

    @property
    def content(self) -> str | None:
        """The hash of its result without what only numbers it."""
        return (self.outcome.unnumbered_hash or self.outcome.stable_hash) if self.outcome else None


@dataclass(slots=True, eq=False)
class ModelStep:
    """One model call, with the tool calls that it asked for."""

    agent: str = ""
    steps: list[ToolStep] = field(default_factory=list)
    heard: UserText | None = None  # the user message at the end of its prompt
    said: Speech | None = None  # the text of its response
    opens_task: bool = False
    prompt_size: int | None = None  # in messages; None when the prompt can't be seen
    thread: int = 0  # tells apart agents of one name that work side by side


def actions(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """The calls that may have changed state: writes, and new calls that are not plainly reads.

    A shell or a browser can change anything, whatever its name. Of the commands `patch test mv test cat`, the first
    three are actions.
    """
    found, seen = set(), set()
    for step in steps:
        is_new = step.call is None or step.call not in seen
        if step.changed_something or (is_new and not (step.looks or step.inspects or step.sleeps or step.failed)):
            found.add(step)
        seen.add(step.call)
    return found


def waiting(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """The calls that wait: the settings or their results say so, they block or back off, or a sleep is next to them.

    In `a b z c d` they are b, z and c. A write never waits unless the settings say so.
    """
    sleeps = {index for index, step in enumerate(steps) if step.sleeps}
    for before, step in pairwise(steps):
        step.follow(before)
    return {
        step
        for index, step in enumerate(steps)
        if step.polls
        or index in sleeps
        or (not step.writes and (index - 1 in sleeps or index + 1 in sleeps))
        or (not step.writes and ((step.outcome and step.outcome.waiting) or step.has_blocked or step.backs_off))
    }
