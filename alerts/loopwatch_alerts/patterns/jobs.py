"""A job is all that a run's agents do about one message from outside.

A supervisor's words to a sub-agent look like a user's message, and belong to the supervisor's job.
"""

from dataclasses import dataclass, field

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run, Trace, Turn
from loopwatch_collector.runs.continuity import UNNAMED

FRESH_PROMPT = 2  # messages: the instructions and the input


@dataclass(eq=False)
class Job:
    trace: Trace  # where it began
    turns: list[Turn] = field(default_factory=list)
    user: str = ""
    input: str = ""  # equal for jobs that were given the same; empty where the prompt can't be seen

    @property
    def is_anonymous(self) -> bool:
        """It names no user, and has ended. A user's id is often only on the outermost span, which comes last."""
        if self.user or self.trace.root:
            return not self.user
        spans = self.trace.spans
        missing_parents = {span.parent_id for span in spans.values()} - spans.keys()
        return len(missing_parents) == 1 and self.trace.turns[-1].model.requests == ()


class Callers:
    """Which tool call a span lies inside."""

    def __init__(self, run: Run) -> None:
        self._spans = {trace.trace_id: trace.spans for trace in run.traces}
        self._calls: dict[tuple[str, str], Call | None] = {
            (span.trace_id, span.span_id): call
            for call in run.calls
            for each in call.executions
            for span in (each.span, *each.duplicate_spans)
        }

    def of(self, span: SpanFacts) -> Call | None:
        spans, place, passed = self._spans[span.trace_id], (span.trace_id, span.parent_id), []
        while place not in self._calls:
            self._calls[place] = None  # so that parents that form a ring end the walk
            passed.append(place)
            if above := spans.get(place[1]):
                place = span.trace_id, above.parent_id
        self._calls |= dict.fromkeys(passed, self._calls[place])
        return self._calls[place]


class Jobs:
    def __init__(self, run: Run) -> None:
        self._run, self._callers = run, Callers(run)
        self._traces = {trace.trace_id: trace for trace in run.traces}
        users = {trace.trace_id: trace.user for trace in run.traces}
        # A group chat, or a constant conversation id, puts several users in one run.
        self._users = users if len(set(users.values()) - {""}) > 1 else dict.fromkeys(users, run.user)
        self._of_turn: dict[Turn, Job] = {}
        self._of_segment: dict[tuple[int, str], Job] = {}
        self._of_message: dict[tuple[int, str], Job] = {}
        self._last_of_lead: dict[str, Turn] = {}  # in each trace, of the agent that spoke first
        self._inputs: set[str] = set()
        self.delegations: set[Call] = set()  # the calls that an agent ran inside
        for turn in run.turns:
            self._add(turn)

    def of(self, call: Call) -> Job:
        if call.turn:
            return self._of_turn[call.turn]
        trace_id = call.span.trace_id
        return self._of_segment.setdefault((call.segment, self._users[trace_id]), Job(self._traces[trace_id]))

    def _add(self, turn: Turn) -> None:
        trace_id = turn.span.trace_id
        user = self._users[trace_id]
        job = self._of_segment.get((turn.segment, user)) or self._delegated(turn) or self._shared(turn, user)
        job = job or Job(self._traces[trace_id], user=user, input=self._input(turn))
        job.turns.append(turn)
        self._of_turn[turn] = self._of_segment[turn.segment, user] = self._of_message[turn.user_turn, user] = job
        if self._last_of_lead.get(trace_id, turn).agent == turn.agent:
            self._last_of_lead[trace_id] = turn

    def _delegated(self, turn: Turn) -> Job | None:
        """It runs inside a tool, or the agent that leads its trace has just given it a fresh task."""
        if (caller := self._callers.of(turn.span)) and caller.turn in self._of_turn:
            self.delegations.add(caller)
            return self.of(caller)
        lead, previous = self._last_of_lead.get(turn.span.trace_id), turn.previous
        if not lead or lead.agent == turn.agent or _has_unnamed(lead, turn):
            return None
        is_fresh = previous is None or (previous.span.start < lead.span.start and _size(turn) <= _size(previous))
        return self._of_turn[lead] if is_fresh else None

    def _shared(self, turn: Turn, user: str) -> Job | None:
        """A teammate works on the same message. Until both have names, it may be the same agent that got it again."""
        job = self._of_message.get((turn.user_turn, user))
        if job and job.trace.trace_id != turn.span.trace_id and _has_unnamed(job.turns[0], turn):
            return None if _size(turn) == _size(job.turns[0]) else job
        return job

    def _input(self, turn: Turn) -> str:
        prompt = turn.model.prompt
        if not prompt or not prompt.users:
            return ""
        said = repr(([text.hash for text in prompt.users], prompt.size, [each.call_id for each in prompt.answers]))
        self._inputs.add(said)
        # A "yes" means something else after other messages, and in another conversation.
        others = len(self._inputs) - 1
        return f"{said} {others} {self._run.conversation if others and prompt.size > FRESH_PROMPT else ''}"


def _has_unnamed(*turns: Turn) -> bool:
    return any(turn.agent.startswith(UNNAMED) for turn in turns)


def _size(turn: Turn) -> int:
    return turn.model.prompt.size if turn.model.prompt else 0
