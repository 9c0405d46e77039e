"""What each prompt continues: whose turn it follows, which results it holds, and whether the user spoke."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import differ, name_digest
from loopwatch_collector.model.facts import Prompt, SpanFacts, UserText
from loopwatch_collector.model.run import Call, Trace, Turn

UNNAMED = "\0"  # begins the stand-in name of an agent that has no span, or whose span is still open
RECENT_TURNS = 16  # of one agent's name, among which a prompt without random ids looks for its own
Agent = tuple[str, SpanFacts | None]


class Continuity:
    def __init__(self, traces: Sequence[Trace], numbers: Iterator[int]) -> None:
        self.calls_of: dict[Turn, list[Call]] = defaultdict(list)
        self.by_id: dict[str, list[Call]] = {}  # the latest calls under each random id
        self._traces, self._numbers = {trace.trace_id: trace for trace in traces}, numbers
        self._teammates = {name_digest(span.agent) for trace in traces for span in trace.spans.values() if span.agent}
        self._teammates.discard(name_digest("user"))
        self._agent_under: dict[tuple[str, str], Agent] = {}
        self._recent: dict[str, deque[Turn]] = defaultdict(lambda: deque(maxlen=RECENT_TURNS))
        self._last_reader: dict[Turn, Turn] = {}  # the latest turn whose prompt ends on this turn's results
        self._said: dict[Turn, UserText | None] = {}
        self._heard: dict[tuple[str, int], Turn] = {}

    def agent_of(self, span: SpanFacts) -> Agent:
        """The nearest agent's name and span. What a tool does inside itself is not its caller's work."""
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

    def read_prompt(self, turn: Turn) -> None:
        prompt = turn.model.prompt
        said = (
            next((text for text in reversed(prompt.users) if text.sender not in self._teammates), None)
            if prompt
            else None
        )
        turn.previous = previous = self._previous(turn, said)
        had_turns = bool(self._recent[turn.agent])
        self._recent[turn.agent].append(turn)
        if prompt:
            self._take_answers(turn, prompt)
        self._said[turn] = said or (self._said[previous] if previous else None)
        if previous and not self._has_user_news(turn, previous, said):
            turn.segment, turn.user_turn = previous.segment, previous.user_turn
            return
        turn.segment = turn.user_turn = next(self._numbers)
        first = self._heard.get((said.hash, said.nth)) if said else None
        turn.opens_task = had_turns or (said is not None and first is None)
        if (
            first
            and first.agent != turn.agent
            and (not had_turns or (previous and first.user_turn > previous.user_turn))
        ):
            turn.user_turn, turn.opens_task = first.user_turn, False  # a teammate has read this message already
        elif said:
            self._heard[said.hash, said.nth] = turn

    def _previous(self, turn: Turn, said: UserText | None) -> Turn | None:
        """Agents of one name can work side by side, and a guardrail or a summary can come between two turns."""
        turn.agent, agent_span = self.agent_of(turn.span)
        prompt = turn.model.prompt
        for answer in prompt.answers if prompt else ():
            if (calls := self.by_id.get(answer.call_id)) and (asker := calls[0].turn):
                turn.agent = asker.agent if turn.agent.startswith(UNNAMED) else turn.agent
                if asker.agent == turn.agent:
                    previous, self._last_reader[asker] = self._last_reader.get(asker, asker), turn
                    return previous
        recent = [each for each in reversed(self._recent[turn.agent]) if not self._is_beside(each, turn, agent_span)]
        if not said or not prompt or not recent:
            return next(iter(recent), None)
        followed = {each.previous for each in recent}
        for each in recent:
            before = self._said[each]
            if before and before.hash == said.hash and each not in followed and self._awaits_results(each):
                return each
        earlier = recent[0].model.prompt
        is_side_call = not prompt.calls and not prompt.answers and earlier is not None and prompt.size <= earlier.size
        return None if is_side_call and self._awaits_results(recent[0]) and self._said[recent[0]] else recent[0]

    def _is_beside(self, earlier: Turn, turn: Turn, agent_span: SpanFacts | None) -> bool:
        if earlier.span.end > turn.span.start and not self.calls_of.get(earlier):
            return True
        its_span = self.agent_of(earlier.span)[1]
        return bool(agent_span and its_span and its_span is not agent_span and its_span.end > turn.span.start)

    def _awaits_results(self, turn: Turn) -> bool:
        return any(not call.shown for call in self.calls_of.get(turn, ())) or turn.span.failed

    def _take_answers(self, turn: Turn, prompt: Prompt) -> None:
        previous = turn.previous
        asked = self.calls_of.get(previous, []) if previous else []
        waiting = [call for call in asked if not call.shown]
        earlier = previous.model.prompt if previous else None
        is_stale = earlier == prompt and prompt.calls > 0 and not self._repeats_what_was_answered(previous)
        for answer in prompt.answers:
            if answer.call_id in self.by_id:
                found = [call for call in self.by_id[answer.call_id] if not call.shown]
            elif is_stale:
                continue  # under reused ids, old results would pass for new ones
            else:
                unshown = [call for call in waiting if not call.shown]
                unnamed = [call for call in unshown if not answer.call_id or not is_random(call.call_id, call.name)]
                found = [call for call in unnamed if call.call_id == answer.call_id]
                found = found or [call for call in unnamed if not call.call_id or not answer.call_id]
                is_new = not (earlier and answer in earlier.answers)
                turn.after_gap |= not found and is_new and is_random(answer.call_id, answer.tool)
            for call in found[:1]:
                call.shown, call.answer = True, answer.outcome
        in_one_message = not prompt.calls and any(call.shown for call in waiting) and not prompt.answers[0].call_id
        for call in waiting:
            call.shown = bool(call.shown) or in_one_message
        if previous and earlier and previous.model.requests is not None:
            turn.after_gap |= prompt.calls - earlier.calls > max(len(asked), len(previous.model.requests))

    def _repeats_what_was_answered(self, turn: Turn | None) -> bool:
        """Then a full sliding window looks the same from one turn to the next."""
        if not turn or not turn.previous:
            return False
        now, before = ([(c.name, c.args_hash) for c in self.calls_of.get(each, ())] for each in (turn, turn.previous))
        return now == before and not self._awaits_results(turn.previous)

    def _has_user_news(self, turn: Turn, previous: Turn, said: UserText | None) -> bool:
        prompt, earlier, before = turn.model.prompt, previous.model.prompt, self._said[previous]
        asked = self.calls_of.get(previous, ())
        gave_answer = not asked and not previous.span.failed
        in_new_trace = previous.span.trace_id != turn.span.trace_id
        if said is None or before is None or prompt is None:
            can_see_users = prompt is not None and before is not None
            return bool(said and said.unanswered) or (not can_see_users and gave_answer and in_new_trace)
        has_results = any(call.shown for call in asked)
        growth = prompt.size - earlier.size if earlier else 0
        # A text that is rendered anew each turn, with the time or the state in it, is still the same message.
        only_took_results = earlier is not None and growth == 2 and prompt.calls > earlier.calls
        if has_results and (not said.unanswered or only_took_results):
            return False
        if not differ(said.hash, before.hash) and said.nth <= before.nth:
            is_last = said.unanswered and said is prompt.users[-1]
            return is_last and (gave_answer or (has_results and in_new_trace))
        if growth > 0 and asked and said.unanswered and not has_results:
            for call in asked:  # some agents give the model a tool's result as plain user text
                call.shown = None
            return False
        return True
