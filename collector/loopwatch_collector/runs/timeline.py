"""Puts a run's calls in order: who asked for what, what came back, and where the user spoke."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from loopwatch_collector.call_ids import is_random
from loopwatch_collector.facts import Arguments, Prompt, SpanFacts, UserText
from loopwatch_collector.hashing import differ, name_digest
from loopwatch_collector.linking import Linker
from loopwatch_collector.runs.run import Call, Execution, Trace, Turn

UNNAMED = "\0"  # begins the stand-in name of an agent whose span is still open
THINKING_TIME = 15 * 10**9  # with no prompt to tell, a pause this long between traces is taken for a person
CLOCK_GRAIN = 10**6  # JavaScript rounds start times down to the millisecond
MODEL_STARTS, MODEL_ENDS, TOOL_STARTS = 2, 0, 1  # at one instant, in this order


def lay_out(traces: Sequence[Trace], turns: list[Turn], executions: list[Execution]) -> list[Call]:
    return _Timeline(traces).read(turns, executions)


class _Timeline:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces = {trace.trace_id: trace for trace in traces}
        self.teammates = {name_digest(span.agent) for trace in traces for span in trace.spans.values() if span.agent}
        self.teammates.discard(name_digest("user"))
        self.agent_under: dict[tuple[str, str], str] = {}
        self.linker: Linker[Call] = Linker()
        self.numbers = itertools.count(1)
        self.calls: list[Call] = []
        self.calls_of: dict[Turn, list[Call]] = defaultdict(list)
        self.number_of: dict[Turn, int] = {}
        self.by_id: dict[str, list[Call]] = {}  # the latest calls under each random id
        self.last_turn: dict[str, Turn] = {}  # of each agent
        self.last_ended: dict[str, Turn] = {}  # of each agent, and under each trace id
        self.last_orphan: dict[str, Call] = {}
        self.said: dict[Turn, UserText | None] = {}
        self.heard: set[tuple[str, int]] = set()

    def read(self, turns: list[Turn], executions: list[Execution]) -> list[Call]:
        events: list[tuple[int, int, int]] = []
        for index, turn in enumerate(turns):
            asked_at = max(_asked_at(turn) - CLOCK_GRAIN, turn.span.start + 1)
            events += (turn.span.start, MODEL_STARTS, index), (asked_at, MODEL_ENDS, index)
        first_start = _first_starts(executions)
        for position, (at, what, index) in enumerate(events):
            if what == MODEL_ENDS and first_start:
                # A model span can stay open around its tools, and two clocks can disagree.
                starts = [first_start.get(request.call_id, at) for request in turns[index].model.requests or ()]
                began = turns[index].span.start
                events[position] = (min([at, *(start for start in starts if start > began)]), what, index)
        events += [(execution.span.start, TOOL_STARTS, index) for index, execution in enumerate(executions)]
        for _, what, index in sorted(events):
            if what == MODEL_STARTS:
                self._read_prompt(turns[index])
            elif what == MODEL_ENDS:
                self._read_output(turns[index])
            else:
                self._read_execution(executions[index])
        return self.calls

    def _agent_of(self, span: SpanFacts) -> str:
        """The nearest agent's name. Spans are sent when they end, so that of a working agent may not be here yet."""
        spans, parent = self.traces[span.trace_id].spans, span.parent_id
        path: list[str] = []
        while (name := self.agent_under.get((span.trace_id, parent))) is None:
            above = spans.get(parent)
            if above is None or above.agent or len(path) > len(spans):
                name = above.agent if above else UNNAMED + parent if parent else ""
                break
            path.append(parent)
            parent = above.parent_id
        for passed in (*path, parent):
            self.agent_under[span.trace_id, passed] = name
        return name

    def _read_prompt(self, turn: Turn) -> None:
        prompt = turn.model.prompt
        turn.agent = self._agent_of(turn.span)
        answered = self._answered_turn(prompt)
        if answered and turn.agent.startswith(UNNAMED):
            turn.agent = answered.agent
        last = self.last_turn.get(turn.agent)
        # Agents of one name can work side by side, and each prompt says whose calls it continues.
        continues = answered and answered.agent == turn.agent and self._is_unanswered(answered)
        previous = answered if continues else last
        if previous and previous.span.end > turn.span.start and not continues and not self.calls_of.get(previous):
            previous = None
        turn.previous, self.last_turn[turn.agent] = previous, turn
        if prompt:
            self._take_answers(turn, prompt)
        news = self._has_user_news(turn, previous)
        turn.segment = previous.segment if previous and not news else next(self.numbers)
        said = self.said[turn]
        if said:
            turn.opens_task = (said.hash, said.nth) not in self.heard or bool(news and previous) or bool(last and news)
            self.heard.add((said.hash, said.nth))
        else:
            turn.opens_task = bool(news and previous)

    def _answered_turn(self, prompt: Prompt | None) -> Turn | None:
        for answer in prompt.answers if prompt else ():
            if calls := self.by_id.get(answer.call_id):
                return calls[0].turn
        return None

    def _is_unanswered(self, turn: Turn) -> bool:
        return any(call.shown is None for call in self.calls_of.get(turn, ()))

    def _take_answers(self, turn: Turn, prompt: Prompt) -> None:
        previous = turn.previous
        waiting = [call for call in self.calls_of.get(previous, ()) if call.shown is None] if previous else []
        earlier = previous.model.prompt if previous else None
        # A prompt that didn't grow repeats old results, which under reused ids would pass for new ones.
        stale = earlier is not None and prompt.calls > 0 and earlier == prompt and prompt.users != ()
        for answer in prompt.answers:
            if answer.call_id in self.by_id:
                found = [call for call in self.by_id[answer.call_id] if not call.shown]
            elif stale:
                continue
            else:
                unnamed = [call for call in waiting if not call.shown and not is_random(call.call_id, call.name)]
                found = [call for call in unnamed if call.call_id == answer.call_id] or [
                    call for call in unnamed if not call.call_id or not answer.call_id
                ]
                found = found or [call for call in waiting if not call.shown and not answer.call_id]
                turn.after_gap |= (
                    not found and is_random(answer.call_id) and not (earlier and answer in earlier.answers)
                )
            for call in found[:1]:
                call.shown, call.answer = True, answer.outcome
        in_one_message = not prompt.calls and any(call.shown for call in waiting) and not prompt.answers[0].call_id
        for call in waiting:
            call.shown = bool(call.shown) or in_one_message
        if previous and earlier:
            known = max(len(self.calls_of.get(previous, ())), len(previous.model.requests or ()))
            turn.after_gap |= previous.model.requests is not None and prompt.calls - earlier.calls > known

    def _has_user_news(self, turn: Turn, previous: Turn | None) -> bool:
        prompt = turn.model.prompt
        said = (
            next((text for text in reversed(prompt.users) if text.sender not in self.teammates), None)
            if prompt
            else None
        )
        before = self.said.get(previous) if previous else None
        self.said[turn] = said or before
        if previous is None:
            return True
        asked = self.calls_of.get(previous, ())
        gave_answer = not asked and not previous.span.failed
        if said is None or before is None:
            if said and said.unanswered:
                return True
            can_see_users = prompt is not None and before is not None
            return not can_see_users and gave_answer and previous.span.trace_id != turn.span.trace_id
        if differ(said.hash, before.hash) or said.nth > before.nth:
            # Some agents give the model a tool's result as plain user text.
            grew = prompt and previous.model.prompt and prompt.size > previous.model.prompt.size
            if grew and asked and said.unanswered and not any(call.shown for call in asked):
                for call in asked:
                    call.shown = None
                return False
            return True
        return gave_answer and said.unanswered and prompt is not None and said is prompt.users[-1]

    def _read_output(self, turn: Turn) -> None:
        self.number_of[turn] = number = next(self.numbers)
        self.last_ended[turn.agent] = self.last_ended[turn.span.trace_id] = turn
        self.last_orphan.pop(turn.agent, None)
        calls = self.calls_of[turn]
        same_request: dict[tuple[str, str, str | None], Call] = {}
        by_id: dict[str, list[Call]] = {}
        for request in turn.model.requests or ():
            call = Call(request.name, request.call_id, request.arguments, turn)
            if is_random(request.call_id, request.name):
                call = same_request.setdefault((call.call_id, call.name, call.args_hash), call)
                if not call.requested:
                    by_id.setdefault(call.call_id, []).append(call)
            call.requested += 1
            if call.requested == 1:
                call.agent, call.segment, call.turn_number = turn.agent, turn.segment, number
                call.after_gap = not calls and _follows_gap(turn, self.calls_of)
                calls.append(call)
        self.by_id.update(by_id)
        self.calls += calls
        if turn.model.requests is not None or not turn.span.failed:
            offered = None if turn.model.requests is None else calls
            self.linker.offer(None, turn.span.parent_id, turn.span.start, _asked_at(turn), offered)

    def _read_execution(self, execution: Execution) -> None:
        tool = execution.tool
        own = tool.arguments or (Arguments(tool.stamped_hash) if tool.stamped_hash else None)
        own_hash = own.hash if own else None
        call = self.linker.claim(None, execution.span.parent_id, tool.name, tool.call_id, own_hash)
        call = call or self._unrequested(execution, own)
        if own and (call.arguments is None or (tool.arguments and own_hash != call.args_hash)):
            call.arguments = own
        execution.args_hash = own_hash or call.args_hash
        (call.blocked if execution.prevented else call.executions).append(execution)

    def _unrequested(self, execution: Execution, arguments: Arguments | None) -> Call:
        """The call of an execution whose request can't be seen."""
        span, tool = execution.span, execution.tool
        random_id = is_random(tool.call_id, tool.name)
        agent = self._agent_of(span)
        turn = self.last_ended.get(agent) or (
            self.last_ended.get(span.trace_id) if agent[:1] in ("", UNNAMED) else None
        )
        for earlier in self.by_id.get(tool.call_id, ()):
            same = earlier.name == tool.name and not differ(earlier.args_hash, arguments.hash if arguments else None)
            if same and earlier.turn is turn:
                return earlier
        call = Call(tool.name, tool.call_id, arguments, turn, agent=turn.agent if turn else agent)
        before = self.last_orphan.get(call.agent)
        side_by_side = before is not None and span.start < before.span.end
        if turn and turn.model.requests is None:
            call.turn_number = self.number_of[turn]
        else:
            call.turn_number = before.turn_number if before and side_by_side else next(self.numbers)
        if turn:
            call.segment = turn.segment
            self.calls_of[turn].append(call)
        elif before and (before.span.trace_id == span.trace_id or span.start - before.span.end < THINKING_TIME):
            call.segment = before.segment
        else:
            call.segment = next(self.numbers)
        if random_id:
            self.by_id[tool.call_id] = [call]
        self.last_orphan[call.agent] = call
        self.calls.append(call)
        return call


def _asked_at(turn: Turn) -> int:
    return min(turn.span.end, *(span.end for span in turn.doubles)) if turn.doubles else turn.span.end


def _first_starts(executions: list[Execution]) -> dict[str, int]:
    return {e.tool.call_id: e.span.start for e in reversed(executions) if is_random(e.tool.call_id, e.tool.name)}


def _follows_gap(turn: Turn, calls_of: dict[Turn, list[Call]]) -> bool:
    """Whether spans are missing between this turn and the agent's last one with calls."""
    at: Turn | None = turn
    while at and (at is turn or not calls_of.get(at)):
        if at.after_gap:
            return True
        at = at.previous
    return False
