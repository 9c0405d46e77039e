"""Tells which run a LangGraph node is working for."""

import re
import threading
import weakref
from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.config import get_config
from langgraph.runtime import get_runtime

from loopwatch.guard.guard import Guard

_TASK_ID = re.compile(r":[^|]*")
MAX_KEYS = 8000  # four a run; the longest idle is forgotten
MAX_IDLE_NODES = 20_000  # visited by all the runs that wait to be resumed, at about 2 KB each


@dataclass(frozen=True)
class NodeLocation:
    """Where LangGraph is running the current node."""

    thread: str | None = None
    invocation: object = None  # new for each `invoke` or `stream`, unless the caller passes a `control`
    subgraph: str = ""
    step: str = ""
    retry: int = 0
    node: str = ""
    step_number: int = 0
    # LangGraph doesn't say when an `invoke` or `stream` is over, but it makes a writer for each and then lets it go.
    writer: object = field(default=None, compare=False)

    @classmethod
    def here(cls) -> "NodeLocation":
        try:
            config, runtime = get_config(), get_runtime()
        except (RuntimeError, KeyError):  # a node that is called as a plain function
            return cls()
        info = getattr(runtime, "execution_info", None)
        subgraph, step = (info.checkpoint_ns.rpartition("|")[0], info.checkpoint_id) if info else ("", "")
        retry = info.node_attempt if info else 0
        thread, about = config.get("configurable", {}).get("thread_id"), config.get("metadata", {})
        thread, control = None if thread is None else str(thread), getattr(runtime, "control", None)
        node, number = about.get("langgraph_node", ""), about.get("langgraph_step", 0)
        return cls(thread, control, subgraph, step, retry, node, number, getattr(runtime, "stream_writer", None))


@dataclass(eq=False)
class GraphRun:
    """The work on one human message, with its guard."""

    guard: Guard
    is_ambiguous: bool = False  # another run may have the same key, so results stay within one step
    has_answers: bool = False
    _answered: dict[tuple[NodeLocation, object], object] = field(default_factory=dict)
    step_number: int = 0
    nodes: int = 0  # visited so far
    keys: set[object] = field(default_factory=set)
    writers: set[int] = field(default_factory=set)  # of the graphs and subgraphs that are working on it
    is_resumable: bool = True
    _agents: dict[str, str] = field(default_factory=dict)  # by subgraph and node
    _history_sizes: dict[str, int] = field(default_factory=dict)  # by agent

    def agent(self, place: NodeLocation, history_size: int) -> str:
        """Names the agent at a node. A subgraph entered again with a longer history is the same agent, and otherwise a
        parallel branch."""
        binding = f"{place.subgraph}|{place.node}"
        if binding not in self._agents:
            name = _TASK_ID.sub("", binding)
            self._agents[binding] = name if history_size > self._history_sizes.get(name, -1) else binding
        self._history_sizes[self._agents[binding]] = history_size
        return self._agents[binding]

    def answers_first(self, call_id: str | None, messages: list[Any], place: NodeLocation) -> bool:
        """Whether this answer is the one to change the state. A call that ran once must change it once."""
        if any(isinstance(message, ToolMessage) and message.tool_call_id == call_id for message in messages):
            return False
        calls = next((message.tool_calls for message in reversed(messages) if isinstance(message, AIMessage)), [])
        if sum(call["id"] == call_id for call in calls) < 2:
            return True
        return self._answered.setdefault((replace(place, writer=None), call_id), own := object()) is own


class GraphRuns:
    """The runs of one `GraphGuard`. A message's id alone doesn't identify a run: a program may send one message object
    many times."""

    def __init__(self, template: Guard) -> None:
        self._template, self._lock = template, threading.Lock()
        self._recent: OrderedDict[object, GraphRun] = OrderedDict()
        self._released_writers: deque[tuple[weakref.ref[GraphRun], int]] = (
            deque()
        )  # filled by the garbage collector, so with no lock
        self._idle: dict[GraphRun, int] = {}  # with its nodes, oldest first
        self._idle_nodes = 0

    def of(self, messages: list[Any], place: NodeLocation, *, calls_model: bool) -> GraphRun:
        start = next((at for at in reversed(range(len(messages))) if _is_human(messages[at])), None)
        task = None if start is None else messages[start]
        answers = [message for message in messages[start or 0 :] if isinstance(message, AIMessage)]
        # Without an id, a message is known by its position: a checkpointer hands back copies.
        task_key = place.thread, getattr(task, "id", None) or start
        is_under_way = bool(answers) and (not calls_model or bool(answers[-1].tool_calls))
        own_key = task_key, place.invocation, place.subgraph
        graph_key = place.thread, place.invocation, place.subgraph
        with self._lock:
            self._free_finished_runs()
            run = known = self._recent.get(own_key)
            if run is None and answers:  # a subgraph carries on the work of the graph around it
                run = self._recent.get((task_key, place.invocation))
            if run is None and is_under_way and place.thread is not None:  # resumed
                run = self._recent.get((task_key, place.subgraph))
            if known and calls_model and not answers:  # a retry, or another run under the same `control`
                known.is_ambiguous = True
                run = None if known.has_answers else known
            if run is None:
                guard = self._template.for_run(conversation=place.thread)
                # A thread that starts the same task twice may be two users, each with a checkpointer of their own.
                has_rival = known or (place.thread is not None and self._recent.get((task_key, place.subgraph)))
                run = GraphRun(guard, is_ambiguous=bool(has_rival))
                # A node has added a human message, such as a page, a summary or a teammate's words.
                before = self._recent.get(graph_key) if place.invocation else None
                if before and 0 < before.step_number < place.step_number:
                    guard.detector.circles, guard.orders = before.guard.detector.circles, before.guard.orders
                    if getattr(task, "name", None):  # a teammate asks for nothing anew
                        guard.detector.writes = before.guard.detector.writes
            if run.is_ambiguous:
                run.guard.detector.circles.restart()
            run.step_number = place.step_number
            if run.is_ambiguous and not _repeats_a_call(answers):  # then what it has counted may be another's
                run.guard.forget_calls()
            run.has_answers |= bool(answers)
            for key in (own_key, graph_key, (task_key, place.invocation), (task_key, place.subgraph)):
                self._recent[key] = run
                self._recent.move_to_end(key)
                run.keys.add(key)
            while len(self._recent) > MAX_KEYS:
                oldest_key, oldest = self._recent.popitem(last=False)
                oldest.keys.discard(oldest_key)
            self._follow(run, place)
            return run

    def _follow(self, run: GraphRun, place: NodeLocation) -> None:
        self._idle_nodes -= self._idle.pop(run, 0)
        run.nodes += 1
        if not place.subgraph:  # after a subgraph, the graph around it may go on with the run
            run.is_resumable = place.thread is not None
        if place.invocation and place.writer and id(place.writer) not in run.writers:
            run.writers.add(id(place.writer))
            weakref.finalize(place.writer, self._released_writers.append, (weakref.ref(run), id(place.writer)))

    def _free_finished_runs(self) -> None:
        while self._released_writers:
            held, writer = self._released_writers.popleft()
            if run := held():
                run.writers.discard(writer)
                if not (run.writers or run.is_resumable):
                    self._forget(run)
                elif not (run.writers or run in self._idle):
                    self._idle[run] = run.nodes
                    self._idle_nodes += run.nodes
        while self._idle_nodes > MAX_IDLE_NODES and len(self._idle) > 1:
            self._forget(next(iter(self._idle)))

    def _forget(self, run: GraphRun) -> None:
        self._idle_nodes -= self._idle.pop(run, 0)
        for key in run.keys:
            if self._recent.get(key) is run:
                del self._recent[key]


def _repeats_a_call(answers: list[AIMessage]) -> bool:
    names = [call["name"] for answer in answers for call in answer.tool_calls]
    return len(set(names)) < len(names)


def _is_human(message: Any) -> bool:
    """A state without `add_messages` keeps messages as they were given."""
    if isinstance(message, dict):
        return message.get("role", message.get("type")) in ("user", "human")
    if isinstance(message, tuple | list):
        return bool(message) and message[0] in ("user", "human")
    return isinstance(message, HumanMessage | str) or getattr(message, "role", None) in ("user", "human")
