"""Decides whether a repeated write in one task is a duplicate. The guard and `duplicate_write` share this."""

from collections.abc import Sequence
from enum import Enum, auto

from loopwatch_alerts.patterns.effects import can_verify_write, makes_media
from loopwatch_alerts.patterns.repeats import moving
from loopwatch_alerts.patterns.steps import LoopLimits, ToolStep
from loopwatch_alerts.patterns.tool_names import adds, delegates, is_about_a_refund, is_write, may_repeat, sends, undoes
from loopwatch_collector.model.facts import Arguments

MAX_STEPS = 1000  # how many of a task's earlier calls are examined


class Repeat(Enum):
    """What happened between a write and its repeat."""

    NOTHING_NEW = auto()
    AFTER_NEWS = auto()  # there was another action or a new result, and the first write still stands
    AFTER_CHANGE = auto()  # an action may have undone the first write, or changed what it applies to
    AFTER_CHECK = auto()  # the first may have failed, and the agent has looked


def can_be_duplicate(step: ToolStep) -> bool:
    """False for a write that is meant to be repeated, such as a toggle or an image generator."""
    return bool(step.writes and step.call) and not (
        step.polls or may_repeat(step.tool, step.wording) or makes_media(step.tool)
    )


def unseen_action() -> ToolStep:
    """A placeholder for whatever happened in a gap that was not traced or guarded."""
    return ToolStep("", None, None, 0, LoopLimits())


def judge_repeat(
    write: ToolStep, before: Sequence[ToolStep], between: Sequence[ToolStep], *, is_in_doubt: bool
) -> Repeat:
    """`before` are the calls up to the previous, identical write, and `between` are those since.

    `is_in_doubt` means that the previous write ended in an error, such as a timeout, but may still have succeeded.
    """
    if is_in_doubt and any(_checks(step, write) for step in between):
        return Repeat.AFTER_CHECK
    # A shell or browser call may change something whatever its name, and even if it fails.
    actions = [step for step in between if not (step.looks or _was_refused(step))]
    if any(_may_justify_repeat(step, write) for step in actions):
        return Repeat.AFTER_CHANGE
    if is_in_doubt or not between:
        return Repeat.NOTHING_NEW
    if write.wording and write.wording.is_empty and not moving([*before, *between]).isdisjoint(between):
        return Repeat.AFTER_CHANGE  # as when each `approve()` follows a `get_next()` with another result
    known = {(step.call, step.result) for step in before if step.call and step.result}
    has_news = actions or any(step.looks and (step.call, step.result) not in known for step in between)
    return Repeat.AFTER_NEWS if has_news else Repeat.NOTHING_NEW


def _may_justify_repeat(action: ToolStep, write: ToolStep) -> bool:
    if action.sleeps or action.hands_off or (delegates(action.tool) and not action.writes):
        return False
    if write.wording and write.wording.is_empty:
        return True
    if undoes(write.tool):
        return not undoes(action.tool)
    # If only the settings say that the tool writes, assume the worst: that it sends something.
    if (sends(write.tool) or not is_write(write.tool)) and not _is_only_text(write.wording):
        # Cancelling an order doesn't undo its refund.
        return undoes(action.tool) and (is_about_a_refund(action.tool) or not is_about_a_refund(write.tool))
    return not (adds(write.tool) and adds(action.tool))


def _is_only_text(arguments: Arguments | None) -> bool:
    """The arguments name no target, so the write applies to whatever is open or selected."""
    return bool(arguments and len(arguments.fields or ()) == 1 and arguments.words)


def _was_refused(step: ToolStep) -> bool:
    return bool(step.writes and step.outcome and step.outcome.failed and not step.outcome.unclear)


def _checks(read: ToolStep, retry: ToolStep) -> bool:
    is_answered = read.outcome is not None and not read.outcome.unclear
    return is_answered and not read.writes and can_verify_write(read.tool, read.wording, retry.tool, retry.wording)
