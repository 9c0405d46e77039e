"""Puts a run's calls in order: who asked for what, and what ran."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import differ
from loopwatch_collector.identity.linking import Linker
from loopwatch_collector.model.facts import Arguments, Request
from loopwatch_collector.model.run import Call, Execution, Trace, Turn
from loopwatch_collector.runs.continuity import UNNAMED, Continuity, is_unchanged
from loopwatch_collector.runs.hand_offs import is_hand_off_span, request_behind

THINKING_TIME = 15 * 10**9  # with no prompt to tell, a pause this long between traces is taken for a person
CLOCK_GRAIN = 10**6  # JavaScript rounds start times down to the millisecond
MAX_UNDER_ONE_ID = 32  # different calls that share a random id, among which an unlinked execution looks for its own
MODEL_ENDS, TOOL_STARTS, MODEL_STARTS = range(3)  # at one instant, in this order


def lay_out(traces: Sequence[Trace], turns: list[Turn], executions: list[Execution]) -> list[Call]:
    return _Timeline(traces).read(turns, executions)


class _Timeline:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self.linker: Linker[Call] = Linker()
        self.numbers = itertools.count(1)
        self.continuity = Continuity(traces, self.numbers)
        self.calls_of, self.by_id = self.continuity.calls_of, self.continuity.by_id
        self.calls: list[Call] = []
        self.number_of: dict[Turn, int] = {}
        self.last_ended: dict[str, Turn] = {}  # of each agent, and under each trace id
        self.last_under: dict[str, Turn] = {}  # each parent span
        self.last_unrequested: dict[str, Call] = {}  # of each agent
        self.follows_gap: dict[Turn, bool] = {}  # spans are missing since the agent's last turn with calls

    def read(self, turns: list[Turn], executions: list[Execution]) -> list[Call]:
        events: list[tuple[int, int, int]] = []
        first_start = _first_starts(executions)
        first_inside = {execution.span.parent_id: execution.span.start for execution in reversed(executions)}
        for index, turn in enumerate(turns):
            began = turn.span.start
            asked_at = max(_asked_at(turn) - CLOCK_GRAIN, began + 1)
            for request in turn.model.requests or ():
                # A model span can stay open around its tools, and two clocks can disagree.
                start = first_start.get(request.call_id) or first_inside.get(turn.span.span_id, 0)
                if began < start < asked_at:
                    asked_at = start
            events += (began, MODEL_STARTS, index), (asked_at, MODEL_ENDS, index)
        events += [(execution.span.start, TOOL_STARTS, index) for index, execution in enumerate(executions)]
        for _, what, index in sorted(events):
            if what == MODEL_STARTS:
                text = self.continuity.follow(turns[index])
                if not executions:
                    self._read_requests_in_prompt(turns[index])
                self.continuity.read_prompt(turns[index], text)
            elif what == MODEL_ENDS:
                self._read_output(turns[index])
            else:
                self._read_execution(executions[index])
        return self.calls

    def _read_output(self, turn: Turn) -> None:
        self.number_of[turn] = next(self.numbers)
        self.last_ended[turn.agent] = self.last_ended[turn.span.trace_id] = turn
        self.last_under[turn.span.parent_id] = turn
        self.last_unrequested.pop(turn.agent, None)
        self.follows_gap[turn] = turn.after_gap or self._inherits_gap(turn.previous)
        calls = self._add_calls(turn, turn.model.requests or ())
        if turn.model.requests is not None or not turn.span.failed:
            offered = None if turn.model.requests is None else calls
            self.linker.offer(None, turn.span.parent_id, turn.span.start, _asked_at(turn), offered)

    def _read_requests_in_prompt(self, turn: Turn) -> None:
        """Where a response wasn't recorded and no tool has a span, only the next prompt tells what was asked for."""
        previous, prompt = self._asker_before(turn), turn.model.prompt
        if not (prompt and prompt.requests and previous in self.number_of and previous and not previous.span.failed):
            return
        earlier = previous.model.prompt
        if previous.model.requests or self.calls_of[previous] or earlier is None or is_unchanged(earlier, prompt):
            return
        has_new_calls = prompt.calls > earlier.calls or prompt.answers != earlier.answers
        if has_new_calls and (previous.model.requests is None or previous.model.asks_for_tools):
            self._add_calls(previous, [each for each in prompt.requests if each.call_id not in self.by_id])

    def _asker_before(self, turn: Turn) -> Turn | None:
        """The agent's previous turn, unless its prompt carries on the history of a teammate who handed over."""
        latest, prompt = self.last_ended.get(turn.span.trace_id), turn.model.prompt
        if latest and latest.agent != turn.agent and prompt and prompt.requests and (earlier := latest.model.prompt):
            own = turn.previous.model.prompt if turn.previous else None
            before = prompt.calls - len(prompt.requests)
            if earlier.calls == before and not (own and own.calls == before):
                return latest
        return turn.previous

    def _add_calls(self, turn: Turn, requests: Sequence[Request]) -> list[Call]:
        calls: list[Call] = []
        same_request: dict[tuple[str, str, str | None], Call] = {}
        by_id: dict[str, list[Call]] = {}
        for request in requests:
            call = Call(request.name, request.call_id, request.arguments, turn, needs_arguments=request.needs_arguments)
            if is_random(request.call_id, request.name):
                call = same_request.setdefault((call.call_id, call.name, call.args_hash), call)
                if not call.requested:
                    by_id.setdefault(call.call_id, []).append(call)
            call.requested += 1
            if call.requested == 1:
                call.agent, call.segment, call.turn_number = turn.agent, turn.segment, self.number_of[turn]
                call.after_gap = not calls and self.follows_gap[turn]
                calls.append(call)
                if request.outcome:
                    call.by_provider, call.shown, call.answer = True, True, request.outcome
                else:
                    self.calls_of[turn].append(call)  # the next prompt owes it a result
        for call_id, its_calls in by_id.items():
            self.continuity.expect_results(call_id, its_calls)
        self.calls += calls
        return calls

    def _inherits_gap(self, previous: Turn | None) -> bool:
        return bool(previous and not self.calls_of.get(previous) and self.follows_gap.get(previous, previous.after_gap))

    def _name_hand_off(self, execution: Execution) -> None:
        """Its span's input is the agent that it leaves, and no argument."""
        span = execution.span
        turn = self.last_under.get(span.parent_id) or self.last_ended.get(self.continuity.agent_of(span)[0])
        if turn and (call := request_behind(execution.tool, self.calls_of[turn])):
            execution.tool = replace(execution.tool, name=call.name, call_id=call.call_id, arguments=None)

    def _read_execution(self, execution: Execution) -> None:
        if is_hand_off_span(execution.tool.name, execution.tool.call_id):
            self._name_hand_off(execution)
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
        agent, _ = self.continuity.agent_of(span)
        turn = self.last_ended.get(agent) or (
            self.last_ended.get(span.trace_id) if agent[:1] in ("", UNNAMED) else None
        )
        for earlier in self.by_id.get(tool.call_id, [])[:MAX_UNDER_ONE_ID]:
            same = earlier.name == tool.name and not differ(earlier.args_hash, arguments.hash if arguments else None)
            if same and earlier.turn is turn:
                return earlier
        call = Call(tool.name, tool.call_id, arguments, turn, agent=turn.agent if turn else agent)
        before = self.last_unrequested.get(call.agent)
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
            self.continuity.expect_results(tool.call_id, [call])
        self.last_unrequested[call.agent] = call
        self.calls.append(call)
        return call


def _asked_at(turn: Turn) -> int:
    return min(turn.span.end, *(span.end for span in turn.duplicate_spans)) if turn.duplicate_spans else turn.span.end


def _first_starts(executions: list[Execution]) -> dict[str, int]:
    return {e.tool.call_id: e.span.start for e in reversed(executions) if is_random(e.tool.call_id, e.tool.name)}
