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
    """Most caches leave no mark, but a provider draws new ids for each answer. Takes the turns in time order."""
    first: dict[str, ModelCall] = {}  # by the response's id, and by that of its first request
    for turn in turns:
        model = turn.model
        if not (model.prompt and model.usage):
            continue
        ids = [model.response_id] if model.response_id else []
        ids += [request.call_id for request in (model.requests or ())[:1] if is_random(request.call_id, request.name)]
        # Only the first id is asked: under a new response id, an old call id is the model's doing.
        earlier = first.get(ids[0]) if ids else None
        if earlier and is_random(ids[0]) and (earlier.prompt, earlier.usage) == (model.prompt, model.usage):
            turn.model = replace(model, usage=FROM_CACHE)
        for each in ids:
            first.setdefault(each, model)
