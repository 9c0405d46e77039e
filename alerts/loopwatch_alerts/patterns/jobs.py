"""Groups a run's calls into jobs. A job is all that the run's agents do in response to one outside message.

A supervisor's instruction to a sub-agent looks like a user's message, but belongs to the supervisor's job.
"""

from dataclasses import dataclass, field

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run, Trace, Turn
from loopwatch_collector.runs.continuity import UNNAMED

FRESH_PROMPT = 2  # messages: the instructions and the input


@dataclass(eq=False)
class Job:
    """The model calls that were made in response to one outside message."""

    trace: Trace  # where it began
    turns: list[Turn] = field(default_factory=list)
    user: str = ""
    input: str = ""  # equal for jobs with the same input; empty if the prompt was not captured

    @property
    def is_anonymous(self) -> bool:
        """The job has ended with no user id. Until it ends we can't tell, since the id is often on the root span."""
        if self.user or self.trace.root:
            return not self.user
        spans = self.trace.spans
        missing_parents = {span.parent_id for span in spans.values()} - spans.keys()
        return len(missing_parents) == 1 and self.trace.turns[-1].model.requests == ()


class Callers:
    """Finds the tool call that encloses a span."""

    def __init__(self, run: Run) -> None:
        self._spans = {trace.trace_id: trace.spans for trace in run.traces}
        self._calls: dict[tuple[str, str], Call | None] = {
            (span.trace_id, span.span_id): call
            for call in run.calls
            for execution in call.executions
            for span in (execution.span, *execution.duplicate_spans)
        }

    def of(self, span: SpanFacts) -> Call | None:
        spans, key, visited = self._spans[span.trace_id], (span.trace_id, span.parent_id), []
        while key not in self._calls:
            self._calls[key] = None  # ends the walk if the parent ids form a cycle
            visited.append(key)
            if parent := spans.get(key[1]):
                key = span.trace_id, parent.parent_id
        self._calls |= dict.fromkeys(visited, self._calls[key])
        return self._calls[key]


class Jobs:
    """Assigns each call of a run to its job."""

    def __init__(self, run: Run) -> None:
        self._run, self._callers = run, Callers(run)
        self._traces = {trace.trace_id: trace for trace in run.traces}
        users = {trace.trace_id: trace.user for trace in run.traces}
        # A group chat, or a constant conversation id, puts several users in one run.
        self._users = users if len(set(users.values()) - {""}) > 1 else dict.fromkeys(users, run.user)
        self._of_turn: dict[Turn, Job] = {}
        self._of_segment: dict[tuple[int, str], Job] = {}
        self._of_message: dict[tuple[int, str], Job] = {}
        self._last_of_lead: dict[str, Turn] = {}  # by trace: the latest turn of its first agent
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
        """The parent's job, if this turn runs inside a tool or the trace's first agent has just delegated to it."""
        if (caller := self._callers.of(turn.span)) and caller.turn in self._of_turn:
            self.delegations.add(caller)
            return self.of(caller)
        lead, previous = self._last_of_lead.get(turn.span.trace_id), turn.previous
        if not lead or lead.agent == turn.agent or _has_unnamed(lead, turn):
            return None
        is_fresh = previous is None or (previous.span.start < lead.span.start and _size(turn) <= _size(previous))
        return self._of_turn[lead] if is_fresh else None

    def _shared(self, turn: Turn, user: str) -> Job | None:
        """The job of a teammate with the same message. An unnamed agent may instead be the same one, run again."""
        job = self._of_message.get((turn.user_turn, user))
        if job and job.trace.trace_id != turn.span.trace_id and _has_unnamed(job.turns[0], turn):
            return None if _size(turn) == _size(job.turns[0]) else job
        return job

    def _input(self, turn: Turn) -> str:
        prompt = turn.model.prompt
        if not prompt or not prompt.users:
            return ""
        key = repr(([text.hash for text in prompt.users], prompt.size, [answer.call_id for answer in prompt.answers]))
        self._inputs.add(key)
        # The same text, such as "yes", is a different input later in a conversation, or in another one.
        others = len(self._inputs) - 1
        return f"{key} {others} {self._run.conversation if others and prompt.size > FRESH_PROMPT else ''}"


def _has_unnamed(*turns: Turn) -> bool:
    return any(turn.agent.startswith(UNNAMED) for turn in turns)


def _size(turn: Turn) -> int:
    return turn.model.prompt.size if turn.model.prompt else 0
