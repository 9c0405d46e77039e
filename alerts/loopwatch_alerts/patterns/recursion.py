"""An agent delegates nearly its own task to a new agent, which does the same.

The enclosing spans don't end while this goes on, so the chain is found from each agent's prompt.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from loopwatch_alerts.patterns.progress import MIN_SHARED_TEXT, rewords, share_seen
from loopwatch_collector.identity.sketches import minhashes
from loopwatch_collector.model.run import Call, Turn

MAX_OPEN_CALLS = 32  # recent calls that are searched for the one that started a new agent


def chains_in(turns: Sequence[Turn], calls_of: dict[Turn, list[Call]], depth: int) -> Iterator[list[Call]]:
    """Yields chains in which each call started the agent that made the next.

    Useful recursion, such as walking a tree, is not matched, because each level names something new.
    """
    started_by: dict[Turn, Call | None] = {}
    parent_of: dict[Call, Call] = {}
    asked: deque[Call] = deque(maxlen=MAX_OPEN_CALLS)
    for turn in turns:
        prompt = turn.model.prompt
        if prompt and prompt.users and prompt.users[-1].words and not prompt.answers:
            task = minhashes(prompt.users[-1].words)
            parent = next((call for call in reversed(asked) if _starts(call, turn, task)), None)
        else:
            parent = started_by.get(turn.previous) if turn.previous else None
        started_by[turn] = parent
        for call in calls_of.get(turn, ()):
            if call.arguments and call.arguments.words:
                asked.append(call)
                if parent and parent.arguments and rewords(call.arguments, [parent.arguments]):
                    parent_of[call] = parent
    taken: set[Call] = set()
    for call in reversed(parent_of):
        chain = [call]
        while chain[-1] in parent_of and chain[-1] not in taken:
            chain.append(parent_of[chain[-1]])
        if len(chain) >= depth and taken.isdisjoint(chain):
            yield chain[::-1]
            taken.update(chain)


def _starts(call: Call, turn: Turn, task: frozenset[int]) -> bool:
    assert call.arguments and call.turn
    began = turn.span.start
    ends = [execution.span.end for execution in call.executions] or ([call.read_by.span.start] if call.read_by else [])
    is_open = call.turn.span.start < began and all(end > began for end in ends)
    asked = minhashes(call.arguments.words)
    return is_open and max(share_seen(asked, [task]), share_seen(task, [asked])) >= MIN_SHARED_TEXT
