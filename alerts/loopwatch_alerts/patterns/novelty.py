"""Tells whether a span repeats something that its run has already done, said or been told.

Every pattern that takes more than a turn or two needs a repeat. So the engine judges a turn that has none by the last
few spans alone. A repeat that is missed here only delays an alert, until the run is next judged whole.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from loopwatch_alerts.patterns.news import Knowledge
from loopwatch_alerts.patterns.progress import MAX_RECENT_CALLS, MIN_SHARED_TEXT, MIN_SHARED_WORDS
from loopwatch_alerts.patterns.tool_names import is_hand_off
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import remarks_in, without_fields
from loopwatch_collector.identity.sketches import minhashes
from loopwatch_collector.model.facts import Outcome, Request, SpanFacts, ToolCall

NEVER = -1
SUSPECT_SCORE = 3  # as in `learning`, and far below its limit, since this one sees less
IsWrite = Callable[[str, str], bool]  # from a service and a tool


class Precedent(NamedTuple):
    """What a span has to do with earlier ones. Times are in nanoseconds."""

    needs_since: int  # the oldest span that it must be judged with, such as the request of its call
    repeats_at: int  # the latest span that it repeats, or NEVER


class Novelty:
    """The memory of one run. It keeps hashes, each with the time of its span."""

    def __init__(self) -> None:
        self._id_starts: dict[int, int] = {}
        self._ends: dict[int, int] = {}
        self._wordings: dict[str, deque[bytes]] = {}  # the latest sketches of arguments, and of speech
        self._knowledge, self._score = Knowledge(), 0.0
        self._has_tool_results = False

    def observe(self, span: SpanFacts, is_write: IsWrite) -> Precedent:
        self._span, self._needs_since, self._repeats_at = span, span.start, NEVER
        if tool := span.tool:
            self._observe_call("ran", tool, is_write)
            self._has_tool_results |= bool(tool.outcome and tool.outcome.hash)
            self._observe_outcome("result", tool.outcome)
        if model := span.model:
            self._link(model.response_id)
            for request in model.requests or ():
                self._observe_call("asked", request, is_write)
            for answer in model.prompt.answers if model.prompt else ():
                # A prompt quotes the last results until the next call, however many turns that takes.
                if not is_random(answer.call_id, answer.tool) or self._see("answered", answer.call_id) == NEVER:
                    self._link(answer.call_id, answer.tool)
                    self._observe_outcome("answer", answer.outcome)
            if model.prompt and model.prompt.users:
                self._observe_phrases(model.prompt.users[-1].phrases)
            for key in self._keys_of_speech():
                self._repeat(*key)
        return Precedent(self._needs_since, self._repeats_at)

    def _observe_call(self, kind: str, call: Request | ToolCall, is_write: IsWrite) -> None:
        self._link(call.call_id, call.name)
        arguments = call.arguments
        if arguments and (remarks := remarks_in(arguments)):
            self._repeat(kind, call.name, without_fields(arguments, (), remarks))
        if digest := arguments.hash if arguments else isinstance(call, ToolCall) and call.stamped_hash:
            earlier = self._repeat(kind, call.name, digest)
            if earlier != NEVER and is_write(self._span.service, call.name):  # a duplicate can come any time later
                self._needs_since = min(self._needs_since, earlier)
        if is_hand_off(call.name, arguments):
            self._repeat(kind, "hand-off")
        if arguments and arguments.words and not arguments.is_program:
            self._observe_wording(kind, arguments.words, MIN_SHARED_WORDS)

    def _observe_outcome(self, kind: str, outcome: Outcome | None) -> None:
        if outcome and (outcome.failed or outcome.declines):
            self._repeat(kind, "failure")
        elif outcome and outcome.stable_hash:
            self._repeat(kind, outcome.stable_hash)
        if outcome and (kind == "result" or not self._has_tool_results):  # or each result would repeat itself
            self._observe_phrases(outcome.phrases)

    def _observe_phrases(self, phrases: bytes) -> None:
        if phrases:
            gain = self._knowledge.read(phrases).gain
            self._score = min(max(self._score + gain, 0), 2 * SUSPECT_SCORE)
            if gain > 0 and self._score >= SUSPECT_SCORE:
                self._repeats_at = self._span.start

    def _keys_of_speech(self) -> Iterator[tuple[str, ...]]:
        span, model = self._span, self._span.model
        assert model
        if span.failed:
            yield "said", "failure"
        elif (speech := model.speech) and not model.requests:
            yield "said", "courtesy" if speech.is_courtesy else speech.hash or "nothing"
            if speech.words:
                self._observe_wording("said", speech.words, MIN_SHARED_TEXT)

    def _observe_wording(self, kind: str, sketch: bytes, threshold: float) -> None:
        latest = self._wordings.setdefault(kind, deque(maxlen=MAX_RECENT_CALLS))
        own = minhashes(sketch)
        if len(own.intersection(memoryview(b"".join(latest)).cast("H"))) >= threshold * len(own):
            self._repeats_at = self._span.start
        latest.append(sketch[: len(sketch) // 2 * 2])

    def _link(self, call_id: str, tool: str = "") -> None:
        if call_id and is_random(call_id, tool):
            self._needs_since = min(self._needs_since, self._id_starts.setdefault(hash(call_id), self._span.start))

    def _repeat(self, *key: str) -> int:
        """Returns when it was last seen. Spans that overlap trace one call twice, and repeat nothing."""
        earlier = self._see(*key)
        if earlier > self._span.start:
            return NEVER
        self._repeats_at = max(self._repeats_at, earlier)
        return earlier

    def _see(self, *key: str) -> int:
        earlier = self._ends.get(digest := hash(key), NEVER)
        self._ends[digest] = max(earlier, self._span.end)
        return earlier
