"""Patterns in which one model request is retried again and again without getting an answer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from loopwatch_collector.model.run import Turn
from loopwatch_collector.runs.continuity import MIN_NEW_REQUEST_PAUSE


def is_empty(turn: Turn) -> bool:
    """Whether the response was really empty. If the prompt has no text either, it just wasn't captured."""
    model = turn.model
    sees_text = model.prompt is not None and bool(model.prompt.users or any(a.outcome for a in model.prompt.answers))
    is_media = model.usage is not None and bool(model.usage.output_audio or model.usage.output_image)
    is_silent = model.speech is not None and not (model.speech.hash or model.speech.repeats or model.requests)
    return is_silent and sees_text and not (is_media or model.embeds or turn.span.failed)


def has_failed(turn: Turn) -> bool:
    return turn.span.failed


def streaks(turns: Sequence[Turn], is_fruitless: Callable[[Turn], bool]) -> Iterator[list[Turn]]:
    """Yields the consecutive fruitless attempts at each request, up to the first that gets an answer."""
    tries: dict[object, list[Turn]] = defaultdict(list)
    request_of: dict[Turn | None, object] = {}
    for turn in turns if any(map(is_fruitless, turns)) else ():
        prompt = turn.model.prompt
        request: object = turn.agent, prompt and (prompt.users[-1].hash if prompt.users else None, prompt.answers)
        if turn.previous in request_of and _is_retry_with_note(turn):
            request = request_of[turn.previous]
        if not is_fruitless(turn):
            yield tries.pop(request, [])
        elif not tries[request] or tries[request][-1].span.end <= turn.span.start:  # overlapping calls are samples
            tries[request].append(turn)
            request_of[turn] = request
    yield from tries.values()


def _is_retry_with_note(turn: Turn) -> bool:
    """A retry that appends a note such as "The last call failed", too quickly to be a person's message."""
    before = turn.previous
    if not (before and before.model.prompt and turn.model.prompt):
        return False
    is_quick = turn.span.start - before.span.end < MIN_NEW_REQUEST_PAUSE
    return is_quick and 0 < turn.model.prompt.size - before.model.prompt.size <= 2
