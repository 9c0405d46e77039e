"""Decides whether each model call made progress. Every pattern in `circles` builds on this.

A tool call is stale if it asks again, in the same or other words, and gets what the agent already has. A response's
text is stale if its words and numbers were used recently. Anything that was not captured counts as new.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from loopwatch_alerts.patterns.steps import ModelStep, ToolStep, actions, waiting
from loopwatch_collector.identity.hashing import name_digest
from loopwatch_collector.identity.sketches import minhashes
from loopwatch_collector.model.facts import Arguments, Speech, UserText
from loopwatch_collector.runs.connected import connected

MAX_RECENT_CALLS = 30  # of each agent
MAX_RECENT_RESPONSES = 8  # with more, any discussion of one topic would seem to repeat itself
# The share of a call's words, or of its result's phrases, that must have been seen before.
MIN_SHARED_WORDS, MIN_SHARED_RESULT = 0.5, 0.8
# Long instructions use lower thresholds. Maps the share of repeated words to the share of the result that must be old.
INSTRUCTION_THRESHOLDS = {MIN_SHARED_WORDS: 0.6, 0.7: 0.4}
MIN_SHARED_TEXT = 0.8
MIN_MEANINGFUL_WORDS = 12  # a text this long is more than an acknowledgement or a hand-off note
MAX_POLITE_WORDS = 5  # new words that a mere "thank you" may have
MAX_VERDICT_WORDS = 2
PERSON = name_digest("user")  # frameworks that name the sender of every message give a person this name
WordHashes = frozenset[int]


@dataclass(slots=True, eq=False)
class Progress:
    """What one model call and its tool calls contributed to the run."""

    move: ModelStep
    has_input: bool = False  # it read a message that is new, or that a person sent
    converses: bool = False  # it continues a conversation, and is not a separate request or a second sample
    view: UserText | None = None  # the screen or page that followed its calls
    is_shown_a_page: bool = False  # the message that it read is the view of the turn before, and a long one
    says_new: bool = False
    changes: bool = False  # a call made a change that was not made before
    fresh: list[ToolStep] = field(default_factory=list)
    stale: dict[ToolStep, ToolStep] = field(default_factory=dict)  # maps to the earlier call that it repeats or rewords

    @property
    def is_stale(self) -> bool:
        return bool(self.stale) and not self.fresh


def share_seen(own: WordHashes, others: Iterable[WordHashes]) -> float:
    """The fraction of `own` that appears in any of `others`."""
    return 1 - len(own.difference(*others)) / len(own) if own else 1.0


def rewords(wording: Arguments, earlier: Sequence[Arguments]) -> bool:
    """Whether the arguments name nothing new, and mostly reuse the earlier calls' words."""
    return _names_nothing_new(wording, earlier) and _words_seen(wording, earlier) >= MIN_SHARED_WORDS


def fills_a_slot(own: bytes, earlier: Sequence[bytes]) -> bool:
    """Whether the last three texts are one template with a new value each time, as in "open bugs about …".

    That is working through a list. A rewording instead drops, moves and reuses words.
    """
    if len(earlier) < 2:
        return False
    words, last, before = minhashes(own), minhashes(earlier[-1]), minhashes(earlier[-2])
    template = last & before
    slot = words - template
    return template < words and template < last and share_seen(slot, map(minhashes, earlier)) == 0


def _names_nothing_new(wording: Arguments, earlier: Sequence[Arguments]) -> bool:
    """Arguments with no names at all have no sketch."""
    return (
        bool(wording.names) and share_seen(minhashes(wording.names), [minhashes(other.names) for other in earlier]) == 1
    )


def _words_seen(wording: Arguments, earlier: Sequence[Arguments]) -> float:
    return share_seen(minhashes(wording.words), [minhashes(other.words) for other in earlier])


def by_agent(judged: Sequence[Progress]) -> list[list[Progress]]:
    agent_turns: dict[str, list[Progress]] = defaultdict(list)
    for turn in judged:
        agent_turns[turn.move.agent].append(turn)
    return list(agent_turns.values())


def by_team(judged: Sequence[Progress]) -> list[list[Progress]]:
    """Agents that hand the work over, or read each other's messages, also see each other's results."""
    agents = {agent: index for index, agent in enumerate(dict.fromkeys(turn.move.agent for turn in judged))}
    if len(agents) < 2:
        return [list(judged)]
    links = (
        (agents[one.move.agent], agents[other.move.agent])
        for one, other in pairwise(judged)
        if _is_from_a_teammate(other.move.heard) or any(step.hands_off for step in one.move.steps)
    )
    return [[turn for turn in judged if turn.move.agent in team] for team in map(set, connected(list(agents), links))]


def is_verdict(said: Speech) -> bool:
    """It is meant for a program, as the name of the next speaker or a moderator's ledger is."""
    return said.is_json or 0 < len(minhashes(said.words)) <= MAX_VERDICT_WORDS


def _is_from_a_teammate(heard: UserText | None) -> bool:
    return heard is not None and heard.sender not in ("", PERSON)


def progress_of(moves: Sequence[ModelStep]) -> list[Progress]:
    judged = [Progress(move) for move in moves]
    for agent_turns in by_agent(judged):
        for before, turn in pairwise(agent_turns):
            before.view = _view_after(before.move, turn.move)
            turn.is_shown_a_page = bool(before.view and before.view.phrases)
            earlier, size = before.move.prompt_size, turn.move.prompt_size
            turn.converses = earlier is not None and size is not None and size > earlier
    _assess_text(judged)
    for team_turns in by_team(judged):
        _assess_calls(team_turns)
    return judged


def _view_after(move: ModelStep, following: ModelStep) -> UserText | None:
    """The screen or page that a browser agent is shown in a user message. It is the call's real result."""
    heard = following.heard
    is_view = heard and heard.stable_hash and heard.nth == 1 and any(not step.hands_off for step in move.steps)
    asks_for_a_summary = following.said and not following.steps and not any(s.only_acknowledged for s in move.steps)
    return heard if is_view and not (asks_for_a_summary or _is_from_a_teammate(heard)) else None


def _assess_text(judged: Sequence[Progress]) -> None:
    recent: deque[Speech] = deque(maxlen=MAX_RECENT_RESPONSES)
    verdicts: deque[Speech] = deque(maxlen=MAX_RECENT_RESPONSES)  # apart, or they would crowd out the talk
    words_of: dict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=MAX_RECENT_RESPONSES))  # by agent
    spoken: set[str | None] = set()
    heard_before: set[str] = set()
    before: Progress | None = None
    for turn in judged:
        move, heard, said = turn.move, turn.move.heard, turn.move.said
        if heard and (heard.hash in spoken or (recent and _quotes(heard, recent[-1]))):
            turn.converses = True  # a teammate's words, which were judged when they were said
        elif _is_from_a_teammate(heard) and before and before.move.said and before.move.said.is_json:
            turn.converses, before.says_new = True, False  # a moderator's ledger, and the instruction from it
        elif heard and _is_from_a_teammate(heard) and heard.hash in heard_before:
            turn.converses = True
        elif heard:
            text = heard.stable_hash or heard.hash
            turn.has_input = text not in heard_before or (move.opens_task and not (before and before.move.steps))
            turn.converses |= heard.nth > 1
            heard_before.update((text, heard.hash))
        if said and said.hash:
            alike = verdicts if is_verdict(said) else recent
            turn.says_new = said.hash not in spoken and not _was_said_before(said, alike, words_of[move.agent])
            words_of[move.agent].extend([] if said.hash in spoken else [said.words])
            spoken.add(said.hash)
            alike.append(said)
        before = turn


def _quotes(heard: UserText, said: Speech) -> bool:
    """Frameworks put a few words, such as the speaker's name, around what a teammate said."""
    theirs, own = minhashes(said.words), minhashes(heard.words)
    return len(theirs) > 3 and share_seen(theirs, [own]) >= MIN_SHARED_TEXT and len(own - theirs) <= 6


def _was_said_before(said: Speech, recent: Sequence[Speech], own_words: Sequence[bytes]) -> bool:
    """A new number always counts as new, whatever the wording: an offer, a move in a game, an order's id."""
    if said.is_courtesy and any(other.is_courtesy for other in recent):
        return len(minhashes(said.words).difference(*[minhashes(other.words) for other in recent])) <= MAX_POLITE_WORDS
    return (
        bool(said.words)
        and not (said.is_document or fills_a_slot(said.words, own_words))
        and share_seen(minhashes(said.numbers), [minhashes(other.numbers) for other in recent]) == 1
        and share_seen(minhashes(said.words), [minhashes(other.words) for other in recent]) > MIN_SHARED_TEXT
    )


@dataclass(slots=True)
class _PastCall:
    """A tool call and its result."""

    step: ToolStep
    result: str
    view: str | None
    position: int

    @property
    def phrases(self) -> WordHashes:
        return minhashes(self.step.outcome.phrases if self.step.outcome else b"")


def _assess_calls(team_turns: Sequence[Progress]) -> None:
    steps = [step for turn in team_turns for step in turn.move.steps if not step.hands_off]
    acts, waits = actions(steps), waiting(steps)
    known: deque[_PastCall] = deque(maxlen=MAX_RECENT_CALLS)
    position = last_action = 0
    for turn in team_turns:
        view = turn.view.stable_hash if turn.view else None
        for step in turn.move.steps:
            if step.hands_off or step.sleeps:
                continue
            position += 1
            now = _PastCall(step, step.content or "", view, position)
            same = next((old for old in reversed(known) if step.call and old.step.call == step.call), None)
            if same and now.result and (same.result, same.view) == (now.result, view):
                if step not in waits and same.position >= last_action:  # otherwise it checks a later change
                    turn.stale[step] = same.step
            elif now.result and not (step.changed_something or step in waits) and (reworded := _reworded(now, known)):
                turn.stale[step] = reworded
            else:
                turn.fresh.append(step)
                turn.changes |= not same and step.is_change
                last_action = position if step in acts else last_action
            known.append(now)


def _reworded(now: _PastCall, known: Sequence[_PastCall]) -> ToolStep | None:
    """The earlier call that this one rewords without getting a new result, if any."""
    step, wording, outcome = now.step, now.step.wording, now.step.outcome
    if not (wording and outcome):
        return None
    is_prose = step.asks_in_words
    if not is_prose and outcome.is_bare and not now.view:
        return None  # any two commands can both say "done"
    if not wording.words and not (now.view or outcome.phrases or len(minhashes(outcome.words)) >= MIN_MEANINGFUL_WORDS):
        return None  # and any two buttons can both say "clicked"
    earlier = [old for old in known if old.step.tool == step.tool and old.step.call != step.call]
    wordings = [old.step.wording for old in earlier if old.step.wording]
    if fills_a_slot(wording.words, [other.words for other in wordings]):
        return None
    is_reworded = rewords(wording, wordings)
    if is_reworded and (
        alike := [old.step for old in earlier if old.view == now.view and _has_same_result(old, now, is_prose)]
    ):
        return alike[-1]
    if not (is_prose and now.phrases and earlier):
        return None
    needed = MIN_SHARED_RESULT if is_reworded else math.inf
    # One word can change what a short query asks. A long instruction that is mostly repeated asks the same.
    if len(minhashes(wording.words)) >= MIN_MEANINGFUL_WORDS:
        said_again = _words_seen(wording, wordings)
        said_again = said_again if is_reworded else min(said_again, MIN_SHARED_WORDS)
        needed = min([needed, *(result for words, result in INSTRUCTION_THRESHOLDS.items() if said_again >= words)])
    return earlier[-1].step if share_seen(now.phrases, [old.phrases for old in known]) >= needed else None


def _has_same_result(old: _PastCall, now: _PastCall, is_prose: bool) -> bool:
    """Results also count as the same if they differ only by quoting the query, as in "Nothing found for …"."""
    if old.result == now.result or not is_prose:
        return old.result == now.result
    one, other = old.step, now.step
    if not (one.outcome and other.outcome and one.wording and other.wording and other.outcome.words):
        return False
    changed = minhashes(one.outcome.words) ^ minhashes(other.outcome.words)
    return bool(changed) and changed <= minhashes(one.wording.words) | minhashes(other.wording.words)
