"""One request goes to the model again and again, and no answer comes of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.continuity import QUICKEST_NEW_REQUEST


def is_empty(turn: Turn) -> bool:
    """An instrumentor that records no text leaves responses empty too, but then prompts have no text either."""
    model = turn.model
    sees_text = model.prompt is not None and bool(model.prompt.users or any(a.outcome for a in model.prompt.answers))
    is_media = model.usage is not None and bool(model.usage.output_audio or model.usage.output_image)
    is_silent = model.speech is not None and not (model.speech.hash or model.speech.repeats or model.requests)
    return is_silent and sees_text and not (is_media or model.embeds or turn.span.failed)


def has_failed(turn: Turn) -> bool:
    return turn.span.failed


def streaks(turns: Sequence[Turn], is_fruitless: Callable[[Turn], bool]) -> Iterator[list[Turn]]:
    """The fruitless tries of each request, one after another, until one of them gets an answer."""
    tries: dict[object, list[Turn]] = defaultdict(list)
    request_of: dict[Turn | None, object] = {}
    for turn in turns if any(map(is_fruitless, turns)) else ():
        prompt = turn.model.prompt
        request: object = turn.agent, prompt and (prompt.users[-1].hash if prompt.users else None, prompt.answers)
        if turn.previous in request_of and _only_adds_a_note(turn):
            request = request_of[turn.previous]
        if not is_fruitless(turn):
            yield tries.pop(request, [])
        elif not tries[request] or tries[request][-1].span.end <= turn.span.start:  # side by side, they are samples
            tries[request].append(turn)
            request_of[turn] = request
    yield from tries.values()


def _only_adds_a_note(turn: Turn) -> bool:
    """A program adds "The last call failed" to the history, sooner than a person could, and sends it again."""
    before = turn.previous
    if not (before and before.model.prompt and turn.model.prompt):
        return False
    is_quick = turn.span.start - before.span.end < QUICKEST_NEW_REQUEST
    return is_quick and 0 < turn.model.prompt.size - before.model.prompt.size <= 2
