"""Each loop pattern alone, in the notation of its docstring."""

import re
from dataclasses import replace

import pytest

from loopwatch_alerts.patterns import repeats
from loopwatch_alerts.patterns.steps import LoopLimits, ToolStep
from loopwatch_collector.model.facts import Outcome


def steps_of(text, **limits):
    """`+` joins the calls of one turn, and `?` stands for arguments that can't be seen."""
    steps = []
    for turn, calls in enumerate(text.split()):
        for call in calls.split("+"):
            tool, arguments, sign, result = re.fullmatch(r"(\w)(\d*|\?)(?:([=!])(\w+))?", call).groups()
            outcome = Outcome(stable_hash=f"h:{result}", failed=sign == "!") if sign else None
            seen = None if arguments == "?" else f"h:{arguments}"
            kind = {"writes": tool == "W", "sleeps": tool == "z", "looks": tool not in "WS"}
            steps.append(ToolStep(tool, seen, outcome, turn, LoopLimits(**limits), **kind))
    return steps


def found(pattern, steps, **options):
    """The positions of each group's steps."""
    return [[steps.index(step) for step in group] for group in pattern(steps, **options)]


@pytest.mark.parametrize(
    ("pick", "text", "positions"),
    [
        (repeats.waiting, "a b z c d", [1, 2, 3]),
        (repeats.waiting, "W z W", [1]),
        (repeats.moving, "a=x a=x a=y a a=y", [2, 3]),
        (repeats.moving, "a1=x a2=y a1", []),
    ],
)
def test_waiting_and_moving(pick, text, positions):
    steps = steps_of(text)
    assert sorted(map(steps.index, pick(steps))) == positions


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("a a", []),
        ("a a a", [[0, 1, 2]]),
        ("a a a a a a", [[0, 1, 2, 3, 4, 5]]),
        ("a a a b a a a", [[0, 1, 2], [4, 5, 6]]),
        ("a1 a2 a3", []),
        ("a? a? a?", []),
        ("c a b a b a b d", [[1, 2, 3, 4, 5, 6]]),
        ("a b a b a", []),
        ("a=x a=y a=y a=y", [[1, 2, 3]]),
        ("W=x W=y W=w", [[0, 1, 2]]),
        ("a z a z a z", []),
        ("a b c d e " * 3, [list(range(15))]),
        ("a b c d e f " * 3, []),
    ],
)
def test_in_a_row_or_cycle(text, groups):
    assert found(repeats.in_a_row_or_cycle, steps_of(text)) == groups


@pytest.mark.parametrize(("text", "groups"), [("a b a b", []), ("a b a b a", [[0, 1, 2, 3, 4]]), ("a a", [])])
def test_a_cycle_is_found_early_as_its_last_round_begins(text, groups):
    assert found(repeats.in_a_row_or_cycle, steps_of(text), early=True) == groups


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("a=x b a=x c a=x d a=x e a=x", [[0, 2, 4, 6, 8]]),
        ("a=x b a=x W a=x d a=x e a=x", []),
        ("a=x b a=x W!x a=x d a=x e a=x", [[0, 2, 4, 6, 8]]),
        ("a=x b a=x c a=y d a=x e a=x", []),
        ("a b a c a d a e a", []),
    ],
)
def test_scattered(text, groups):
    assert found(repeats.scattered, steps_of(text)) == groups


@pytest.mark.parametrize(
    ("text", "same_arguments", "groups"),
    [
        ("a1!x b a2!x a3!y a4!x a5!x", False, [[0, 2, 4, 5]]),
        ("a1!x b a2!x a3!y a4!x a5!x", True, []),
        ("a!x a!x a!x a!x", True, [[0, 1, 2, 3]]),
        ("a1!x a2!x a3=x a4!x a5!x", False, []),
        ("a1!x+a2!x a3!x a4!x", False, []),
    ],
)
def test_one_error(text, same_arguments, groups):
    assert found(repeats.one_error, steps_of(text), same_arguments=same_arguments) == groups


@pytest.mark.parametrize(
    ("text", "groups"),
    [("a!x b!y c!x a!z d!y", [[0, 1, 2, 3, 4]]), ("a!x b!y c!x+e a!z d!y", []), ("a!x+b!y c!x a!z d!y", [])],
)
def test_only_failures(text, groups):
    assert found(repeats.only_failures, steps_of(text)) == groups


@pytest.mark.parametrize(
    ("text", "groups"), [("a!x b a!y c a!z", [[0, 2, 4]]), ("a1!x a2!x a3!x", []), ("a!x+a!x a!x b!x b!x b!x", [])]
)
def test_never_runs(text, groups):
    steps = [replace(step, never_ran=step.tool == "a") for step in steps_of(text)]
    assert found(repeats.never_runs, steps) == groups


def test_futile_retries():
    steps = [replace(step, futile_attempts=n) for step, n in zip(steps_of("a!x b!x"), (2, 3), strict=True)]
    assert found(repeats.futile_retries, steps) == [[1]]


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("a=1 a=2 a=3", []),
        ("a=1 a=2 a=1 a=2", [[1, 2, 3]]),
        ("a=1 a=2", []),
        ("a=1 a=1 a=1", []),
        ("a=1 b1 a=2 b2 a=3", []),
        ("a z1 a z2 a z3", [[0, 2, 4]]),
        ("z z z", [[0, 1, 2]]),
        ("a z b1 a z b2 a z", [[0, 3, 6]]),
        ("a z a z W a z", []),
    ],
)
def test_out_of_patience(text, groups):
    assert found(repeats.out_of_patience, steps_of(text, patience=3)) == groups
