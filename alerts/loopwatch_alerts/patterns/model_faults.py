"""One request goes to the model again and again, and no answer comes of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from loopwatch_collector.model.run import Turn


def is_empty(turn: Turn) -> bool:
    """An instrumentor that records no text leaves responses empty too, but then prompts have no text either."""
    model = turn.model
    sees_text = model.prompt is not None and bool(model.prompt.users or any(a.outcome for a in model.prompt.answers))
    is_media = model.usage is not None and bool(model.usage.output_audio or model.usage.output_image)
    is_silent = model.speech is not None and model.speech.hash is None and not model.requests
    return is_silent and sees_text and not (is_media or model.embeds or turn.span.failed)


def has_failed(turn: Turn) -> bool:
    return turn.span.failed


def streaks(turns: Sequence[Turn], is_fruitless: Callable[[Turn], bool]) -> Iterator[list[Turn]]:
    """The fruitless tries of each request, one after another, until one of them gets an answer."""
    tries: dict[object, list[Turn]] = defaultdict(list)
    for turn in turns if any(map(is_fruitless, turns)) else ():
        prompt = turn.model.prompt
        request = turn.agent, prompt and (prompt.users[-1].hash if prompt.users else None, prompt.answers)
        if not is_fruitless(turn):
            yield tries.pop(request, [])
        elif not tries[request] or tries[request][-1].span.end <= turn.span.start:  # side by side, they are samples
            tries[request].append(turn)
    yield from tries.values()
