"""Finds the user's message that led to an alert, among all that a task's model calls were sent."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.content import RunContent

MAX_TURNS_READ = 5  # a prompt can be megabytes


class Request(NamedTuple):
    """A turn, and what the user and the agent had said up to the message that it works on."""

    turn: Turn
    said: list[Message]

    @property
    def text(self) -> str:
        return self.said[-1].text


def first_request(content: RunContent, turns: Sequence[Turn]) -> Request | None:
    """A guardrail or a router may read the message first, inside a template and without the history."""
    requests: list[Request] = []
    for turn in turns[:MAX_TURNS_READ]:
        requests += filter(None, [_request_of(content, turn)])
        if requests and turn.model.requests:
            break
    quoted = (each for each in requests if each.text in requests[0].text)
    return min(quoted, key=lambda each: (len(each.text), -len(each.said)), default=None)


def later_request(content: RunContent, first: Request, turns: Sequence[Turn]) -> Request | None:
    """The last of `turns` that is the user's next message, where one trace holds a whole chat or a batch of jobs.

    A pipeline's next step is not: it has a prompt of its own, and not the first message in its history.
    """
    after_answers = (turn for earlier, turn in pairwise(turns) if not earlier.model.requests)
    openers = [turn for turn in after_answers if turn.opens_task and turn.span.start > first.turn.span.start]
    opening = first.turn.model.prefix
    for request in filter(None, (_request_of(content, turn) for turn in reversed(openers[-MAX_TURNS_READ:]))):
        prefix = request.turn.model.prefix
        is_same_agent = bool(opening and prefix and prefix.hash == opening.hash)
        if is_same_agent or any(message.text == first.text for message in request.said[:-1]):
            return request
    return None


def _request_of(content: RunContent, turn: Turn) -> Request | None:
    """The system prompt is left out, since it is the agent's own, and may be the fix."""
    said = [each for each in content.input(turn) or () if each.role in ("user", "assistant") and each.text]
    while said and said[-1].role != "user":
        said.pop()
    return Request(turn, said) if said else None
