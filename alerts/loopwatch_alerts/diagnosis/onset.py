"""What the prompt gained or lost as a run went wrong, from the facts of its model calls."""

from collections.abc import Iterator

from loopwatch_alerts.diagnosis.results import one
from loopwatch_alerts.diagnosis.run_index import RunIndex, Try, ref_of, tries_of
from loopwatch_alerts.model.alert import Clue, ClueKind
from loopwatch_alerts.model.amounts import plural
from loopwatch_collector.identity.prefixes import SYSTEM, TOOLS, all_changes
from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.continuity import speaker_of

MAX_TURNS_BACK = 8  # a cycle's first round is rarely longer
OPENINGS: dict[str, tuple[ClueKind, str]] = {
    SYSTEM: ("system_prompt", "had a changed system prompt"),
    TOOLS: ("tools", "had changed tools"),
}


def onset_clues(
    index: RunIndex, origin: Turn | None, stuck: Turn, role: str, kept: Try | None, names_origin: bool = True
) -> list[Clue]:
    """`origin` first made the call that `stuck` made again, so what led to the call shows there.

    Of each kind of change, only the one nearest to `stuck` is told.
    """
    nearest: dict[ClueKind, tuple[Turn, Clue]] = {}
    for turn in _back_to(index, origin, stuck):
        is_first_call = names_origin and turn is origin and turn is not stuck
        for clue in (*_changes(index, turn, is_first_call), *_results(index, turn, kept, turn is stuck)):
            nearest.setdefault(clue.kind, (turn, clue))
    roles = {origin if names_origin else None: ", which first made the call,", stuck: f", {role},"}
    clues, named = [], None
    for turn, clue in sorted(nearest.values(), key=lambda each: index.numbers[each[0]]):
        aside = roles.get(turn, "")
        subject = "It also" if turn is named else f"Turn {index.numbers[turn]:,}{aside}"
        clues.append(Clue(clue.kind, f"{subject} {clue.text}.", clue.span, clue.place))
        named = turn
    return clues


def _back_to(index: RunIndex, origin: Turn | None, stuck: Turn) -> list[Turn]:
    turns = [stuck]
    while origin and (earlier := index.previous.get(turns[-1])) and earlier.span.start >= origin.span.start:
        if len(turns) == MAX_TURNS_BACK:
            return [*turns, origin]
        turns.append(earlier)
    return turns


def _changes(index: RunIndex, turn: Turn, is_first_call: bool) -> Iterator[Clue]:
    if not (previous := index.previous.get(turn)) or _is_another_agent(index, previous, turn):
        return
    ref = ref_of(turn.span)
    for part in sorted(_changed_parts(turn) - _routine_parts(index, previous, turn)):
        yield Clue(*OPENINGS[part], ref)
    prompt, earlier = turn.model.prompt, previous.model.prompt
    if not (prompt and earlier):
        return
    is_shorter = 0 < (prompt.whole_size or 0) < (earlier.whole_size or 0)
    # Many chats send only the last few messages with a new request. That lost nothing of a call that is yet to come.
    is_new_request = previous.model.requests == () and previous.span.trace_id != turn.span.trace_id
    if is_shorter and not (is_first_call and is_new_request):
        yield Clue("cut_history", f"had its history cut from {plural(earlier.size, 'message')} to {prompt.size:,}", ref)
    elif turn.segment != previous.segment and prompt.users and _is_from_a_person(index, previous, turn):
        yield Clue("user_message", "had a new user message", ref)


def _is_another_agent(index: RunIndex, previous: Turn, turn: Turn) -> bool:
    """Its prompt is its own, and no change. Until their spans end, a live run's agents have no names."""
    is_new_speaker = speaker_of(previous) != speaker_of(turn)
    return bool(_changed_parts(turn)) and (is_new_speaker or previous in index.handing_off)


def _routine_parts(index: RunIndex, previous: Turn, turn: Turn) -> set[str]:
    """A part that changes on every turn or with every request, as a clock does, explains nothing."""
    before = _changed_parts(previous) if previous.previous else {*OPENINGS}
    routine = _changed_parts(index.following.get(turn)) & before
    if turn.segment == previous.segment:
        return routine
    began = previous
    while began.previous and began.previous.segment == began.segment:
        began = began.previous
    return routine | _changed_parts(began)


def _is_from_a_person(index: RunIndex, previous: Turn, turn: Turn) -> bool:
    """A page's state comes as a user's message on every turn, and a teammate's under its name or after its turn."""
    following = index.following.get(turn)
    follows_teammate = (
        previous.span.trace_id == turn.span.trace_id and index.numbers[turn] > index.numbers[previous] + 1
    )
    users = turn.model.prompt.users if turn.model.prompt else ()
    is_one_of_several = len(users) > 1 and bool(users[-1].sender)
    return not (follows_teammate or is_one_of_several) and not (following and following.segment != turn.segment)


def _changed_parts(turn: Turn | None) -> set[str]:
    places = all_changes(turn.previous.model.prefix, turn.model.prefix) if turn and turn.previous else ()
    return {place.partition(" ")[0] for place in places} & OPENINGS.keys()


def _results(index: RunIndex, turn: Turn, kept: Try | None, is_stuck: bool) -> Iterator[Clue]:
    if kept and is_stuck:
        if kept.call.read_by is turn:
            noun = "error" if kept.outcome and kept.outcome.failed else "result"
            yield Clue("first_shown", f"had just been shown that {noun}", ref_of(turn.span))
        elif kept.call.shown is False and kept.call.turn is turn.previous:
            yield Clue("not_shown", f"had not been shown the result of {kept.call.name}", ref_of(turn.span))
    for call in index.first_setbacks_read_by(turn):
        if not (kept and call is kept.call):
            last = tries_of(call)[-1]
            yield index.clue_about("setback", f"was shown {one(last)} from {call.name}, for the first time", last)
