"""Tells AutoGen's tasks apart. AutoGen has no run id, and gives messages of people and teammates alike the user
role."""

import functools
import uuid
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal
from weakref import WeakKeyDictionary, finalize

from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_core import CancellationToken, MessageHandlerContext
from autogen_core.models import AssistantMessage, LLMMessage, SystemMessage, UserMessage

from loopwatch.guard.circles import CircleTracker
from loopwatch.guard.guard import Guard
from loopwatch.guard.writes import TaskWrites

Speaker = Literal["person", "model"]
# The members of a team share one token for one `run`.
_speakers: WeakKeyDictionary[CancellationToken, dict[str, Speaker]] = WeakKeyDictionary()
_circles: WeakKeyDictionary[CancellationToken, dict[str, CircleTracker]] = WeakKeyDictionary()  # by team
speaking: ContextVar[str] = ContextVar("loopwatch_autogen_agent", default="")


@dataclass
class _AgentTask:
    """One agent's work on one request, with its guard."""

    owner: object
    guard: Guard
    token: CancellationToken | None = None
    asker: str = "user"
    heard: set[int] = field(default_factory=set)


@dataclass
class _TeamJob:
    """A team's work on one message from outside. Its members receive that message one after another."""

    writes: TaskWrites = field(default_factory=TaskWrites)
    members: set[str] = field(default_factory=set)
    message_ids: set[str] = field(default_factory=set)  # of those that no model wrote, also before this job


_jobs: WeakKeyDictionary[CancellationToken, dict[str, _TeamJob]] = WeakKeyDictionary()  # by team
_current_task: ContextVar[_AgentTask | None] = ContextVar("loopwatch_autogen_task", default=None)


class AgentTasks:
    """The tasks of all the agents that were given one guarded client and workbench."""

    def __init__(self, template: Guard) -> None:
        _watch_speakers()
        self._template, self._started = template, 0
        self._owner = object()
        self._latest = _AgentTask(self._owner, template.for_run())
        self._by_message: dict[int, _AgentTask] = {}  # the last message of each model call, while it lives

    def of_model_call(self, messages: Sequence[LLMMessage], token: CancellationToken | None) -> Guard:
        dialogue = [message for message in reversed(messages) if not isinstance(message, SystemMessage)]
        unanswered = takewhile(lambda message: not isinstance(message, AssistantMessage), dialogue)
        news = [message for message in unanswered if isinstance(message, UserMessage)]
        task = self._continued(dialogue, token)
        team, is_new = _team() if token else None, False
        circles = _circles.setdefault(token, {}).setdefault(team, CircleTracker()) if token and team else None
        if task is None or any(_sets_task(message, task, token) for message in news):
            if circles:
                circles.restart()
            task = _AgentTask(self._owner, self._template.for_run(), asker=news[-1].source if news else "user")
            if _speaker(task.asker, token) == "model":
                task.asker = "user"
            self._started += 1
            is_new = True
        task.guard.detector.circles = circles or task.guard.detector.circles
        for message in news:
            # A custom agent may be a person, or a program that keeps saying the same.
            if _speaker(message.source, token) is None and (words := hash(str(message.content))) not in task.heard:
                task.heard.add(words)
                task.guard.forget_calls()
        if token and team:  # only now, as what this member has just heard may be old to the team
            task.guard.detector.writes = _join_job(token, team, starts_task=is_new)
        task.token, self._latest = token, task
        if dialogue:
            self._by_message[id(dialogue[0])] = task
            finalize(dialogue[0], self._by_message.pop, id(dialogue[0]), None)
        _current_task.set(task)  # an agent starts its tool calls from the context that called the model
        return task.guard

    def of_tool_call(self, token: CancellationToken | None) -> tuple[Guard, str]:
        """The guard, and the scope of the call's result. If the task is only a guess, the result is not shared."""
        if (task := self._own()) and task.token in (token, None):
            return task.guard, ""
        is_guess = self._started > 1 and self._template.identity.conversation is None
        return self._latest.guard, uuid.uuid4().hex if is_guess else ""

    def _own(self) -> _AgentTask | None:
        task = _current_task.get()
        return task if task and task.owner is self._owner else None

    def _continued(self, dialogue: Sequence[LLMMessage], token: CancellationToken | None) -> _AgentTask | None:
        for message in dialogue:
            if known := self._by_message.get(id(message)):
                return known
        # A model context may drop or copy messages.
        task = self._own() or self._latest
        return task if self._started and task.token is token else None


def _join_job(token: CancellationToken, team: str, *, starts_task: bool) -> TaskWrites:
    jobs = _jobs.setdefault(token, {})
    job = jobs.setdefault(team, _TeamJob())
    if starts_task and speaking.get() in job.members:  # the same message object was sent again
        job = jobs[team] = _TeamJob(message_ids=job.message_ids)
    job.members.add(speaking.get())
    return job.writes


def _note_outside_messages(messages: Sequence[Any], token: CancellationToken) -> None:
    if team := _team():
        jobs = _jobs.setdefault(token, {})
        known = jobs.setdefault(team, _TeamJob()).message_ids
        if ids := {message.id for message in messages if _speaker(message.source, token) != "model"} - known:
            jobs[team] = _TeamJob(message_ids=known | ids)


def _sets_task(message: UserMessage, task: _AgentTask, token: CancellationToken | None) -> bool:
    speaker = _speaker(message.source, token)
    if speaker is not None:
        return speaker == "person"
    return message.source in ("user", task.asker) or token is not task.token or not _team()


def _speaker(name: str, token: CancellationToken | None) -> Speaker | None:
    return _speakers.get(token, {}).get(name) if token else None


def _team() -> str | None:
    try:
        return MessageHandlerContext.agent_id().key
    except RuntimeError:
        return None


@functools.cache
def _watch_speakers() -> None:
    _watch(UserProxyAgent, "person")
    _watch(AssistantAgent, "model")


def _watch(kind: Any, speaker: Speaker) -> None:
    """Notes the name of each agent of this class that takes a turn. AutoGen has no hook for that."""
    take_turn = kind.on_messages_stream

    @functools.wraps(take_turn)
    def on_messages_stream(self: Any, messages: Any, cancellation_token: Any) -> Any:
        if isinstance(cancellation_token, CancellationToken):
            _speakers.setdefault(cancellation_token, {})[self.name] = speaker
            _note_outside_messages(messages, cancellation_token)
        speaking.set(self.name)
        return take_turn(self, messages, cancellation_token)

    kind.on_messages_stream = on_messages_stream
