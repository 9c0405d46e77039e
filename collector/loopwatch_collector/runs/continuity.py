"""What each prompt continues: whose turn it follows, which results it holds, and whether the user spoke.

Take three turns of one agent:

    1. prompt: "Where is my order?"           output: search, with the id call_0
    2. prompt: ..., the result of call_0      output: "It has shipped."
    3. prompt: ..., "And the invoice?"        output: search, with the id call_0

Turn 1 has no previous turn, so it opens a segment. Turn 2 follows turn 1, and its prompt marks the first search as
shown. It holds no new user message, so it stays in the segment. Turn 3 follows turn 2 and ends on a new user message.
It opens a segment and a task, so its search is no repeat of the first.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import differ, name_digest
from loopwatch_collector.model.facts import Prompt, SpanFacts, UserText
from loopwatch_collector.model.run import Call, Trace, Turn

UNNAMED = "\0"  # begins the stand-in name of an agent that has no span, or whose span is still open
RECENT_TURNS = 16  # of one agent's name, among which a prompt without random ids looks for its own
MIN_HUMAN_PAUSE = 5 * 10**9  # nanoseconds; few programs wait for a person inside a trace
MIN_NEW_REQUEST_PAUSE = 10**9
MAX_TIMES_ASKED = 10  # with no pause; whoever goes on is a program
Agent = tuple[str, SpanFacts | None]


def speaker_of(turn: Turn) -> str:
    """The name to show for whoever took a turn. Empty where spans give none."""
    return turn.model.node if turn.agent[:1] in ("", UNNAMED) else turn.agent


class Continuity:
    def __init__(self, traces: Sequence[Trace], numbers: Iterator[int]) -> None:
        self.calls_of: dict[Turn, list[Call]] = defaultdict(list)
        self.by_id: dict[str, list[Call]] = {}  # the latest calls under each random id
        self._unshown_by_id: dict[str, deque[Call]] = {}
        self._traces, self._numbers = {trace.trace_id: trace for trace in traces}, numbers
        self._teammates = {name_digest(span.agent) for trace in traces for span in trace.spans.values() if span.agent}
        self._teammates.discard(name_digest("user"))
        self._user_wrote_at = sorted(
            span.end for trace in traces for span in trace.spans.values() if span.is_user_message
        )
        self._agent_under: dict[tuple[str, str], Agent] = {}
        self._recent: dict[str, deque[Turn]] = defaultdict(lambda: deque(maxlen=RECENT_TURNS))
        self._last_shown_to: dict[Turn, Turn] = {}  # the latest turn whose prompt ends on this turn's results
        self._user_text_of: dict[Turn, UserText | None] = {}  # the user message that a turn works on
        self._first_to_read: dict[tuple[str, int], Turn] = {}  # of each user message
        self._read: dict[str, None] = {}  # their hashes, in order

    def expect_results(self, random_id: str, calls: list[Call]) -> None:
        """From now on, a result under this id answers these calls."""
        self.by_id[random_id], self._unshown_by_id[random_id] = calls, deque(calls)

    def agent_of(self, span: SpanFacts) -> Agent:
        """The nearest agent's name and span. What a tool does inside itself is not its caller's work."""
        if known := self._agent_under.get((span.trace_id, span.parent_id)):
            return known
        spans, parent = self._traces[span.trace_id].spans, span.parent_id
        path: list[str] = []
        while (agent := self._agent_under.get((span.trace_id, parent))) is None:
            above = spans.get(parent)
            if above is None or above.agent or (above.tool and not span.tool) or len(path) > len(spans):
                agent = (above.agent, above) if above and above.agent else (UNNAMED + parent if parent else "", None)
                break
            path.append(parent)
            parent = above.parent_id
        for passed in (*path, parent):
            self._agent_under[span.trace_id, passed] = agent
        return agent

    def follow(self, turn: Turn) -> UserText | None:
        """Sets the turn's agent and previous turn. Returns the user's latest message, for `read_prompt`."""
        prompt = turn.model.prompt
        text = self._latest_user_text(prompt) if prompt else None
        turn.agent, agent_span = self.agent_of(turn.span)
        previous = self._previous_by_id(turn) or self._previous_by_time(turn, agent_span, text)
        turn.previous = self._before_side_calls(previous, text) or previous
        return text

    def read_prompt(self, turn: Turn, text: UserText | None) -> None:
        """Sets the turn's segment, and marks the calls whose results its prompt holds."""
        prompt, previous, recent = turn.model.prompt, turn.previous, self._recent[turn.agent]
        had_turns = bool(recent)
        recent.append(turn)
        if prompt:
            self._mark_shown(turn, prompt)
        self._user_text_of[turn] = text or (self._user_text_of[previous] if previous else None)
        if previous and self._gives_results_as_user_text(turn, previous, text):
            for call in self.calls_of[previous]:
                call.shown = None  # no id says which call the text answers
        elif (
            not previous
            or self._user_wrote_between(previous, turn)
            or (self._has_new_user_message(turn, previous, text) and not self._is_nudge(turn, previous, text))
        ):
            self._open_segment(turn, text, had_turns)
            return
        turn.segment, turn.user_turn = previous.segment, previous.user_turn
        if (calls := self.calls_of.get(previous)) and all(call.executions for call in calls):
            turn.pause = (turn.span.start - max(call.executions[-1].span.end for call in calls)) / 1e9

    def _user_wrote_between(self, previous: Turn, turn: Turn) -> bool:
        times = self._user_wrote_at
        return bool(times) and bisect_right(times, previous.span.end) < bisect_right(times, turn.span.end)

    def _latest_user_text(self, prompt: Prompt) -> UserText | None:
        for text in reversed(prompt.users):
            if text.sender not in self._teammates:
                return text
        return None

    def _open_segment(self, turn: Turn, text: UserText | None, had_turns: bool) -> None:
        turn.segment = turn.user_turn = next(self._numbers)
        first = self._first_to_read.get((text.hash, text.nth)) if text else None
        turn.opens_task = had_turns or (text is not None and first is None)
        if (
            first
            and first.agent != turn.agent
            and (not had_turns or (turn.previous and first.user_turn > turn.previous.user_turn))
        ):
            turn.user_turn, turn.opens_task = first.user_turn, False  # a teammate has read this message already
        elif text:
            self._first_to_read[text.hash, text.nth] = turn
            self._read[text.hash] = None

    def _previous_by_id(self, turn: Turn) -> Turn | None:
        """Follows the random id of a result in the prompt. A turn with no agent's name takes that of the caller."""
        for answer in turn.model.prompt.answers if turn.model.prompt else ():
            if (calls := self.by_id.get(answer.call_id)) and (caller := calls[0].turn):
                turn.agent = caller.agent if turn.agent.startswith(UNNAMED) else turn.agent
                if caller.agent == turn.agent:
                    previous, self._last_shown_to[caller] = self._last_shown_to.get(caller, caller), turn
                    return previous
        return None

    def _previous_by_time(self, turn: Turn, agent_span: SpanFacts | None, text: UserText | None) -> Turn | None:
        """Agents of one name can work side by side, and a guardrail or a summary can come between two turns."""
        prompt = turn.model.prompt
        recent = [each for each in reversed(self._recent[turn.agent]) if not self._is_parallel(each, turn, agent_span)]
        if not text or not prompt or not recent:
            return next(iter(recent), None)
        followed = {each.previous for each in recent}
        for each in recent:
            its_text = self._user_text_of[each]
            if its_text and its_text.hash == text.hash and each not in followed and self._awaits_results(each):
                return each
        latest, earlier = recent[0], recent[0].model.prompt
        is_side_call = not prompt.calls and not prompt.answers and earlier is not None and prompt.size <= earlier.size
        return None if is_side_call and self._awaits_results(latest) and self._user_text_of[latest] else latest

    def _before_side_calls(self, previous: Turn | None, text: UserText | None) -> Turn | None:
        """A judge or a summary reads the history with a message of its own, which the agent's next prompt lacks."""
        for _ in range(RECENT_TURNS):
            if not (previous and text and not text.unanswered and (its_text := self._user_text_of[previous])):
                break
            if not differ(its_text.hash, text.hash):
                return previous
            previous = previous.previous
        return None

    def _is_parallel(self, earlier: Turn, turn: Turn, agent_span: SpanFacts | None) -> bool:
        if earlier.span.end > turn.span.start and not self.calls_of.get(earlier):
            return True
        its_span = self.agent_of(earlier.span)[1]
        return bool(agent_span and its_span and its_span is not agent_span and its_span.end > turn.span.start)

    def _awaits_results(self, turn: Turn) -> bool:
        return any(not call.shown for call in self.calls_of.get(turn, ())) or turn.span.failed

    def _mark_shown(self, turn: Turn, prompt: Prompt) -> None:
        previous = turn.previous
        requested = self.calls_of.get(previous, []) if previous else []
        waiting = [call for call in requested if not call.shown]
        earlier = previous.model.prompt if previous else None
        # Under reused ids, the old results in an unchanged prompt would pass for new ones.
        is_stale = is_unchanged(earlier, prompt) and prompt.calls > 0 and not self._repeats_what_was_answered(previous)
        unshown = None
        unmatched = []
        for answer in prompt.answers:
            if answer.call_id in self._unshown_by_id:
                call = _first_unshown(self._unshown_by_id[answer.call_id])
            elif is_stale:
                continue
            else:
                unshown = unshown or _UnshownCalls(waiting)
                call = unshown.answered_by(answer.call_id)
                if not call and is_random(answer.call_id, answer.tool):
                    unmatched.append(answer)
            if call:
                call.shown, call.answer, call.read_by = True, answer.outcome, turn
        if unmatched:
            turn.after_gap |= not set(earlier.answers if earlier else ()).issuperset(unmatched)
        in_one_message = not prompt.calls and any(call.shown for call in waiting) and not prompt.answers[0].call_id
        for call in waiting:
            call.shown = bool(call.shown) or in_one_message
        if previous and earlier and previous.model.requests is not None:
            turn.after_gap |= prompt.calls - earlier.calls > max(len(requested), len(previous.model.requests))

    def _repeats_what_was_answered(self, turn: Turn | None) -> bool:
        """A loop fills a sliding window with equal messages, so its prompt rightly stops changing."""
        if not turn or not turn.previous:
            return False
        now, before = ([(c.name, c.args_hash) for c in self.calls_of.get(each, ())] for each in (turn, turn.previous))
        return now == before and not self._awaits_results(turn.previous)

    def _gives_results_as_user_text(self, turn: Turn, previous: Turn, text: UserText | None) -> bool:
        """Some agents give the model a tool's result as a plain user message."""
        if not text or not text.unanswered or not (before := self._user_text_of[previous]):
            return False
        prompt, earlier, requested = turn.model.prompt, previous.model.prompt, self.calls_of.get(previous)
        if not (prompt and earlier and requested and prompt.size > earlier.size):
            return False
        return _is_another_message(text, before) and not any(call.shown for call in requested)

    def _is_nudge(self, turn: Turn, previous: Turn, text: UserText | None) -> bool:
        """Whether a program sent it, like "Continue": the same text again, sooner than a person could answer."""
        prompt = turn.model.prompt
        if not (text and prompt and text.hash in self._read and (text.nth > 1 or prompt.calls)):
            return False
        is_request = (text.asks or text.hash == next(iter(self._read))) and text.nth <= MAX_TIMES_ASKED
        if is_request and previous.model.requests == () and not previous.span.failed:
            return False  # it was answered, and is asked again
        last_end = max([previous.span.end, *(call.span.end for call in self.calls_of.get(previous, ()))])
        in_one_trace = previous.span.trace_id == turn.span.trace_id
        return turn.span.start - last_end < (MIN_HUMAN_PAUSE if in_one_trace else MIN_NEW_REQUEST_PAUSE)

    def _has_new_user_message(self, turn: Turn, previous: Turn, text: UserText | None) -> bool:
        prompt, earlier, before = turn.model.prompt, previous.model.prompt, self._user_text_of[previous]
        requested = self.calls_of.get(previous, ())
        gave_answer = not requested and not previous.span.failed
        in_new_trace = previous.span.trace_id != turn.span.trace_id
        if text is None or before is None or prompt is None:
            can_see_users = prompt is not None and before is not None
            return bool(text and text.unanswered) or (not can_see_users and gave_answer and in_new_trace)
        has_results = any(call.shown for call in requested)
        # A text that is rendered anew each turn, with the time or the state in it, is still the same message.
        only_took_results = earlier is not None and prompt.size == earlier.size + 2 and prompt.calls > earlier.calls
        if has_results and (not text.unanswered or only_took_results):
            return False
        if _is_another_message(text, before):
            return True
        is_last = text.unanswered and text is prompt.users[-1]
        return is_last and (gave_answer or (has_results and in_new_trace))


class _UnshownCalls:
    """One turn's calls that wait for a result, for results that have no random id to go by."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._in_order = deque(calls)
        self._by_id: dict[str, deque[Call]] = defaultdict(deque)
        for call in self._in_order:
            if not is_random(call.call_id, call.name):
                self._by_id[call.call_id].append(call)

    def answered_by(self, call_id: str) -> Call | None:
        """The first with this id, or else with none. A result with no id can answer any call."""
        return _first_unshown(self._by_id[call_id]) or _first_unshown(self._by_id[""] if call_id else self._in_order)


def is_unchanged(earlier: Prompt | None, prompt: Prompt) -> bool:
    """Only some prompts list their requests."""
    return earlier is not None and earlier.size == prompt.size and replace(earlier, requests=prompt.requests) == prompt


def _first_unshown(calls: deque[Call]) -> Call | None:
    """Drops the shown calls before it, so that no later result passes over them again."""
    while calls and calls[0].shown:
        calls.popleft()
    return calls[0] if calls else None


def _is_another_message(text: UserText, before: UserText) -> bool:
    return differ(text.hash, before.hash) or text.nth > before.nth
