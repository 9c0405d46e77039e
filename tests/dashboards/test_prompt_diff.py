"""The prompt diff shows a change wherever it is, stays small, and says what it left out."""

import random
from collections import Counter

import msgspec
import pytest

from loopwatch_alerts.diffs.matching import differences
from loopwatch_collector.extract.calls import MessageResult
from loopwatch_collector.extract.messages import Message
from loopwatch_dashboards.queries.trace.prompt_diff import prompt_diff


def said(text):
    return Message("user", text=text)


def told(text):
    return Message("tool", results=(MessageResult(call_id="call_1", value=text),))


def encoded(before, after):
    return msgspec.json.encode(prompt_diff(before, after)).decode()


@pytest.mark.parametrize("message", [said, told, lambda text: Message("assistant", reasoning=text)])
@pytest.mark.parametrize("filler", ["x", "word ", "a line\n"])
def test_two_changes_far_into_a_message_are_both_shown(message, filler):
    far = filler * 30_000
    [change] = prompt_diff([message(f"{far} Monday {far} red {far}")], [message(f"{far} Friday {far} blue {far}")])
    shown = {kind: " ".join(line for each, line in change.lines if each == kind) for kind in ("removed", "added")}
    assert "Monday" in shown["removed"] and "red" in shown["removed"]
    assert "Friday" in shown["added"] and "blue" in shown["added"]
    assert sum(map(len, shown.values())) < 2000


def test_an_edit_is_shown_among_thousands_of_moved_and_added_messages():
    before = [said(f"Message {n}") for n in range(3000)]
    after = [*before[200:1500], said("Edited"), *before[1501:], *(told(f"New {n}") for n in range(500))]
    [edit] = [each for each in prompt_diff(before, after) if each.change == "changed"]
    assert edit.lines == [("removed", "Message 1500"), ("added", "Edited")]


def test_what_is_left_out_of_a_message_is_told():
    assert "100 more changed lines left out" in encoded([said("a\n" * 300)], [said("b\n" * 300)])
    old, new = (said("".join(f"{word}{n} {'same ' * 100}" for n in range(10))) for word in ("old", "new"))
    assert "4 more changes in this line left out" in encoded([old], [new])


def test_a_diff_of_two_huge_prompts_is_small():
    before, after = ([said(f"{word}{n} {word * 500}\n" * 30) for n in range(300)] for word in ("old", "new"))
    assert len(encoded(before, after)) < 600_000


@pytest.mark.parametrize("seed", range(30))
def test_every_message_is_shown_or_counted(seed):
    chance = random.Random(seed)
    size, variety = chance.choice([5, 150, 600]), chance.choice([3, 1000])
    old, new = ([str(chance.randrange(variety)) for _ in range(chance.randrange(size))] for _ in range(2))
    patched = list(old)
    for gone, come in reversed(differences(old, new)):
        patched[gone.start : gone.stop] = new[come.start : come.stop]
    assert patched == new

    changes, counts = prompt_diff(list(map(said, old)), list(map(said, new))), Counter()
    for each in changes:
        if each.change == "left_out":
            counts.update(added=each.added, removed=each.removed, changed=each.changed, same=each.same)
        else:
            counts[each.change] += getattr(each, "count", 1)
    assert counts.total() - counts["added"] == len(old) and counts.total() - counts["removed"] == len(new)
    assert sum(hasattr(each, "message") for each in changes) <= 100
