"""Whether each move brought a run anything new. Every pattern of `circles` rests on this one judgement.

A call is stale when it asks again, in the same or other words, and gets what the agent already has. Speech is stale
when its words and numbers were said lately. Whatever can't be seen is given the benefit of the doubt.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from loopwatch_alerts.patterns.steps import Move, Step, actions, waiting
from loopwatch_alerts.patterns.tool_names import keeps_notes
from loopwatch_collector.identity.sketches import marks
from loopwatch_collector.model.facts import Arguments, Speech, UserText

REMEMBERED_CALLS = 30  # of each agent; a long run's window holds as many
REMEMBERED_SPEECH = 8  # further back, any talk on one matter has used all its words
# Shares of what was seen before.
ALIKE_WORDING, OLD_RESULT = 0.5, 0.8
# For an instruction to another agent, by how much of it is said again: the closer, the more its result must bring.
PARTLY_OLD_RESULT = {ALIKE_WORDING: 0.6, 0.7: 0.4}
SAME_SPEECH = 0.8
TELLING_WORDS = 12  # a text this long is more than an acknowledgement, or than a line that goes with a hand-off
MAX_POLITE_WORDS = 5  # new ones, in thanks that say nothing else
Marks = frozenset[int]


@dataclass(slots=True, eq=False)
class Progress:
    move: Move
    has_input: bool = False  # it read a message that is new, or that a person sent
    converses: bool = False  # it answers what was said before, and is no separate question or second sample
    says_new: bool = False
    changes: bool = False  # a call made a change that was not made before
    fresh: list[Step] = field(default_factory=list)
    stale: dict[Step, Step] = field(default_factory=dict)  # each with the earlier call that it repeats or rewords

    @property
    def is_stale(self) -> bool:
        return bool(self.stale) and not self.fresh


def share_seen(own: Marks, others: Iterable[Marks]) -> float:
    return 1 - len(own.difference(*others)) / len(own) if own else 1.0


def rewords(wording: Arguments, earlier: Sequence[Arguments]) -> bool:
    """It names nothing that those did not, and most of its words are theirs."""
    return _names_nothing_new(wording, earlier) and _words_seen(wording, earlier) >= ALIKE_WORDING


def fills_a_slot(own: bytes, earlier: Sequence[bytes]) -> bool:
    """The last three share a frame, and each has words of its own in it that are new: "open bugs about …".

    That is going through a list. A rewording drops, moves and reuses words.
    """
    if len(earlier) < 2:
        return False
    words, last, before = marks(own), marks(earlier[-1]), marks(earlier[-2])
    frame = last & before
    slot = words - frame
    return frame < words and frame < last and share_seen(slot, map(marks, earlier)) == 0


def _names_nothing_new(wording: Arguments, earlier: Sequence[Arguments]) -> bool:
    """Arguments with no names at all have no sketch."""
    return bool(wording.names) and share_seen(marks(wording.names), [marks(each.names) for each in earlier]) == 1


def _words_seen(wording: Arguments, earlier: Sequence[Arguments]) -> float:
    return share_seen(marks(wording.words), [marks(each.words) for each in earlier])


def by_agent(judged: Sequence[Progress]) -> list[list[Progress]]:
    own: dict[str, list[Progress]] = defaultdict(list)
    for each in judged:
        own[each.move.agent].append(each)
    return list(own.values())


def progress_of(moves: Sequence[Move]) -> list[Progress]:
    judged = [Progress(move) for move in moves]
    agents = by_agent(judged)
    views = {}
    for own in agents:
        for before, each in pairwise(own):
            if view := _view_after(before.move, each.move):
                views[before.move] = view
            earlier, size = before.move.prompt_size, each.move.prompt_size
            each.converses = earlier is not None and size is not None and size > earlier
    _judge_talk(judged)
    for own in agents:
        _judge_calls(own, views)
    return judged


def _view_after(move: Move, following: Move) -> UserText | None:
    """A browser's or a desktop's state comes as a user message after the result, and is the real result."""
    heard = following.heard
    is_view = heard and heard.stable_hash and heard.nth == 1 and any(not step.hands_off for step in move.steps)
    return heard if is_view else None


def _judge_talk(judged: Sequence[Progress]) -> None:
    lately: deque[Speech] = deque(maxlen=REMEMBERED_SPEECH)
    words_of: dict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=REMEMBERED_SPEECH))  # by agent
    spoken: set[str | None] = set()
    heard_before: set[str] = set()
    before: Move | None = None
    for each in judged:
        move, heard, said = each.move, each.move.heard, each.move.said
        if heard and (heard.hash in spoken or (lately and _quotes(heard, lately[-1]))):
            each.converses = True  # a teammate's words, which were judged when they were said
        elif heard:
            text = heard.stable_hash or heard.hash
            each.has_input = text not in heard_before or (move.opens_task and not (before and before.steps))
            each.converses |= heard.nth > 1
            heard_before.add(text)
        if said and said.hash:
            each.says_new = said.hash not in spoken and not _was_said(said, lately, words_of[move.agent])
            words_of[move.agent].extend([] if said.hash in spoken else [said.words])
            spoken.add(said.hash)
            lately.append(said)
        before = move


def _quotes(heard: UserText, said: Speech) -> bool:
    """Frameworks put a few words, such as the speaker's name, around what a teammate said."""
    theirs, own = marks(said.words), marks(heard.words)
    return len(theirs) > 3 and share_seen(theirs, [own]) >= SAME_SPEECH and len(own - theirs) <= 6


def _was_said(said: Speech, lately: Sequence[Speech], own_words: Sequence[bytes]) -> bool:
    """A new number is news however it is worded: an offer, a move in a game, an order's id."""
    if said.is_courtesy and any(each.is_courtesy for each in lately):
        return len(marks(said.words).difference(*[marks(each.words) for each in lately])) <= MAX_POLITE_WORDS
    return (
        bool(said.words)
        and not (said.is_document or fills_a_slot(said.words, own_words))
        and share_seen(marks(said.numbers), [marks(each.numbers) for each in lately]) == 1
        and share_seen(marks(said.words), [marks(each.words) for each in lately]) > SAME_SPEECH
    )


@dataclass(slots=True)
class _Known:
    """A call with what came of it."""

    step: Step
    result: str
    view: str | None
    position: int

    @property
    def phrases(self) -> Marks:
        return marks(self.step.outcome.phrases if self.step.outcome else b"")


def _judge_calls(own: Sequence[Progress], views: dict[Move, UserText]) -> None:
    steps = [step for each in own for step in each.move.steps if not step.hands_off]
    acts, patient = actions(steps), waiting(steps)
    known: deque[_Known] = deque(maxlen=REMEMBERED_CALLS)
    position = last_action = 0
    for each in own:
        view = views[each.move].stable_hash if each.move in views else None
        for step in each.move.steps:
            if step.hands_off or step.sleeps:
                continue
            position += 1
            now = _Known(step, step.result or "", view, position)
            same = next((old for old in reversed(known) if step.call and old.step.call == step.call), None)
            if same and now.result and (same.result, same.view) == (now.result, view):
                if step not in patient and same.position >= last_action:  # or else it checks what was done since
                    each.stale[step] = same.step
            elif now.result and not (step.changed_something or step in patient) and (reworded := _reworded(now, known)):
                each.stale[step] = reworded
            else:
                each.fresh.append(step)
                each.changes |= not same and _is_change(step)
                last_action = position if step in acts else last_action
            known.append(now)


def _is_change(step: Step) -> bool:
    """A command with nothing to say has most likely done something."""
    is_quiet_command = step.wording and step.wording.is_program and step.outcome and step.outcome.is_bare
    return (step.changed_something and not keeps_notes(step.tool)) or bool(is_quiet_command and not step.failed)


def _reworded(now: _Known, known: Sequence[_Known]) -> Step | None:
    """The earlier call that this one only rewords, to no avail."""
    step, wording, outcome = now.step, now.step.wording, now.step.outcome
    if not (wording and outcome):
        return None
    is_prose = bool(wording.words) and not wording.is_program
    if not is_prose and outcome.is_bare and not now.view:
        return None  # any two commands can both say "done"
    if not wording.words and not (now.view or outcome.phrases or len(marks(outcome.words)) >= TELLING_WORDS):
        return None  # and any two buttons "clicked"
    earlier = [old for old in known if old.step.tool == step.tool and old.step.call != step.call]
    wordings = [old.step.wording for old in earlier if old.step.wording]
    if fills_a_slot(wording.words, [each.words for each in wordings]):
        return None
    if rewords(wording, wordings):
        if alike := [old.step for old in earlier if old.view == now.view and _has_same_result(old, now, is_prose)]:
            return alike[-1]
        if is_prose and now.phrases and share_seen(now.phrases, [old.phrases for old in known]) >= OLD_RESULT:
            return earlier[-1].step
    # One word can change what a short query asks. A long instruction that is mostly said again asks the same.
    if is_prose and len(marks(wording.words)) >= TELLING_WORDS and (own := now.phrases - _boilerplate(earlier)):
        said_again = _words_seen(wording, wordings)
        if not _names_nothing_new(wording, wordings):
            said_again = min(said_again, ALIKE_WORDING)
        old_share = share_seen(own, [old.phrases for old in known])
        if any(said_again >= words and old_share >= result for words, result in PARTLY_OLD_RESULT.items()):
            return earlier[-1].step
    return None


def _boilerplate(results: Sequence[_Known]) -> set[int]:
    """What a tool puts around nearly every result."""
    times = Counter(mark for result in results for mark in result.phrases)
    return {mark for mark, count in times.items() if count >= max(3, 0.75 * len(results))}


def _has_same_result(old: _Known, now: _Known, is_prose: bool) -> bool:
    """A short result often quotes the question, as in "Nothing found for …"."""
    if old.result == now.result or not is_prose:
        return old.result == now.result
    one, other = old.step, now.step
    if not (one.outcome and other.outcome and one.wording and other.wording and other.outcome.words):
        return False
    changed = marks(one.outcome.words) ^ marks(other.outcome.words)
    return bool(changed) and changed <= marks(one.wording.words) | marks(other.wording.words)
