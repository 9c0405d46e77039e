"""An agent hands nearly its own task to a new one, which does the same.

While that goes on, no span above a model call has ended, so the chain is found by what each agent was told.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from loopwatch_alerts.patterns.progress import SAME_SPEECH, rewords, share_seen
from loopwatch_collector.identity.sketches import marks
from loopwatch_collector.model.run import Call, Turn

OPEN_CALLS = 32  # the latest, among which a new agent looks for the call that started it


def chains_in(turns: Sequence[Turn], calls_of: dict[Turn, list[Call]], depth: int) -> Iterator[list[Call]]:
    """Each call of a chain started the agent that made the next. Halving a range or walking a tree names new things."""
    started_by: dict[Turn, Call | None] = {}
    above: dict[Call, Call] = {}
    asked: deque[Call] = deque(maxlen=OPEN_CALLS)
    for turn in turns:
        prompt = turn.model.prompt
        if prompt and prompt.users and prompt.users[-1].words and not prompt.answers:
            task = marks(prompt.users[-1].words)
            parent = next((call for call in reversed(asked) if _starts(call, turn, task)), None)
        else:
            parent = started_by.get(turn.previous) if turn.previous else None
        started_by[turn] = parent
        for call in calls_of.get(turn, ()):
            if call.arguments and call.arguments.words:
                asked.append(call)
                if parent and parent.arguments and rewords(call.arguments, [parent.arguments]):
                    above[call] = parent
    taken: set[Call] = set()
    for call in reversed(above):
        chain = [call]
        while chain[-1] in above and chain[-1] not in taken:
            chain.append(above[chain[-1]])
        if len(chain) >= depth and taken.isdisjoint(chain):
            yield chain[::-1]
            taken.update(chain)


def _starts(call: Call, turn: Turn, task: frozenset[int]) -> bool:
    assert call.arguments and call.turn
    began = turn.span.start
    ends = [each.span.end for each in call.executions] or ([call.read_by.span.start] if call.read_by else [])
    is_open = call.turn.span.start < began and all(end > began for end in ends)
    asked = marks(call.arguments.words)
    return is_open and max(share_seen(asked, [task]), share_seen(task, [asked])) >= SAME_SPEECH
