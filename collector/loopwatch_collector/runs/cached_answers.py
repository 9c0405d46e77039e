"""Answers that came from a cache, and so cost nothing."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_collector.extract.token_counts import FROM_CACHE
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import ModelCall
from loopwatch_collector.model.run import Turn


def is_cached(turn: Turn | None) -> bool:
    return turn is not None and turn.model.usage == FROM_CACHE


def mark_cached_answers(turns: Sequence[Turn]) -> None:
    """Most caches leave no mark, but a provider draws a new id for each answer. Takes the turns in time order.

    A call id that comes again shows no cache: the model or a replay may have repeated it, which `duplicate_id` is for.
    """
    first: dict[str, ModelCall] = {}  # by the response's id
    for turn in turns:
        model = turn.model
        if model.prompt and model.usage and model.response_id:
            earlier = first.setdefault(model.response_id, model)
            is_same = earlier is not model and (earlier.prompt, earlier.usage) == (model.prompt, model.usage)
            if is_same and is_random(model.response_id):
                turn.model = replace(model, usage=FROM_CACHE)
