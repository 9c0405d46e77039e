"""How much a tool's result tells an agent: the share of its words or phrases that the agent had not seen.

It reads only sketches, so it works for any tool and language, and with no content. The share alone would make honest
work look stuck, since a saved record or a filled field reads much like the last. Such a call counts as a step forward.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from loopwatch_alerts.patterns.progress import MAX_RECENT_CALLS, fills_a_slot, rewords
from loopwatch_alerts.patterns.steps import ToolStep
from loopwatch_collector.identity.recent import RecentDict
from loopwatch_collector.identity.sketches import MAX_MINHASHES, in_order, minhashes
from loopwatch_collector.model.facts import Arguments, Outcome, UserText

ENOUGH_NEWS = 0.2  # a turn with this share leaves the score as it is
MAX_RELIEF = 2  # so that one stray find doesn't hide a stall
STEP_FORWARD = 0.4  # the least share that it counts for
COMMAND_FACTOR = 3  # a terminal's screen mostly shows earlier commands, so what a new one adds counts for more
MAX_QUOTED = 0.5  # of a refusal; it often quotes the guess, and so seems new
MAX_CHANCE = 0.1  # that the first minhashes of a new text are all known
MIN_SIZE = 4  # minhashes
MAX_KNOWN = 3072  # minhashes, or 48 long results that are all new; with more, too many would collide
MAX_REMEMBERED = 512  # calls, results and names


class News(NamedTuple):
    """What a result or a turn brought."""

    share: float
    size: int = MAX_MINHASHES  # so that "Clicked" counts for less than the page beside it
    is_same_look: bool = False  # the same call as before got exactly the same
    is_same_refusal: bool = False  # another guess got exactly what the last did

    @property
    def gain(self) -> float:
        """What it adds to the score of a stall."""
        return max(1 - self.share / ENOUGH_NEWS, -MAX_RELIEF)

    def at_least(self, share: float) -> "News":
        return News(min(max(self.share, share), 1), self.size)


class Knowledge:
    """The words and phrases of the latest results."""

    def __init__(self) -> None:
        self._known = ""  # a character for each minhash: quick to search, and a fiftieth of a set's memory

    def add(self, sketch: bytes) -> frozenset[int]:
        """Returns the minhashes that are new."""
        new = [minhash for minhash in minhashes(sketch) if chr(minhash) not in self._known]
        self._known = (self._known + "".join(map(chr, new)))[-MAX_KNOWN:]
        return frozenset(new)

    def read(self, phrases: bytes) -> News:
        """Of a part of a longer text, only the first few minhashes are in that text's sketch too.

        So where the first are all known, and more of them than chance would give, the whole is taken to be old.
        """
        ranked, unseen = in_order(phrases), self.add(phrases)
        share = len(unseen) / max(len(ranked), 1)
        leading = next((rank for rank, minhash in enumerate(ranked) if minhash in unseen), 0)
        return News(0 if leading > 1 and (1 - share) ** leading < MAX_CHANCE else share)


class _Request(NamedTuple):
    """How a call compares with the earlier ones."""

    is_new: bool
    checks_a_change: bool  # it was made before, and something has been changed since
    names_more: bool  # it has an id, a path or a setting that its tool had not been given
    words: frozenset[int]
    has_old_words: bool  # some call had exactly these
    is_next_of_a_list: bool  # it asks what the last did, about another thing
    asks_again: bool  # for the same thing, in other words


class TaskMemory:
    """What an agent has asked and been told since the last user message."""

    def __init__(self, task: UserText | None = None) -> None:
        self.knowledge = Knowledge()
        self.knowledge.add(task.words if task else b"")
        self._changes = 0
        self._seen: RecentDict[object, int] = RecentDict(MAX_REMEMBERED)  # with the number of changes made by then
        # These are by tool.
        self._wordings: dict[str, deque[Arguments]] = defaultdict(lambda: deque(maxlen=MAX_RECENT_CALLS))
        self._last_result: dict[str, str] = {}
        self._gives_hints: set[str] = set()  # its refusals differ, as "too low" and "too high" do

    def read(self, step: ToolStep) -> News | None:
        """None where an old result proves nothing: it confirms a change, or only acknowledges a call."""
        if not (step.content and (outcome := step.outcome)) or outcome.transient:
            return None
        request, is_new = self._compare(step), self._see(step.content) is None
        is_as_last, self._last_result[step.tool] = self._last_result.get(step.tool) == step.content, step.content
        unseen, size = self.knowledge.add(outcome.words), len(minhashes(outcome.words))
        news = (
            self.knowledge.read(outcome.phrases)
            if outcome.phrases
            else News(len(unseen) / max(size, 1), max(size, MIN_SIZE))
        )
        news = news._replace(is_same_look=not (request.is_new or is_new))

        if step.was_refused and news.share <= MAX_QUOTED and not request.checks_a_change:
            if not (is_new or is_as_last or step.is_command):
                self._gives_hints.add(step.tool)
            is_hint = request.is_new and step.tool in self._gives_hints
            return None if is_hint else News(0, news.size, is_same_refusal=request.is_new and is_as_last)
        if outcome.missing and unseen:
            return News(0, news.size)  # it quotes an id that nobody gave the agent
        if request.is_new and step.is_change and not step.was_refused:
            self._changes += 1
            return News(news.share if outcome.phrases else 0).at_least(STEP_FORWARD)
        if request.is_new and step.changed_something:
            return None  # it keeps a to-do list
        is_known_file = bool(step.file) and self._see(step.file) is not None
        is_lookup = step.looks and not (request.words or step.failed or outcome.unnumbered_hash or is_known_file)
        if is_lookup and request.names_more:
            return news.at_least(STEP_FORWARD)  # a record can differ from the last in a few figures, or not at all
        if outcome.phrases:
            found: News | None = _of_long_result(step, request, news) if is_new else news
        else:
            # "Nothing found for …" has no new words but those of the question.
            only_quotes = (request.asks_again or step.inspects) and bool(unseen) and unseen <= request.words
            found = _of_short_result(step, outcome, request, news, is_new=is_new and not only_quotes)
        return None if found and found.gain > 0 and request.checks_a_change else found

    def has_had(self, result: str | None) -> bool:
        return result is not None and self._seen[result] is not None

    def _compare(self, step: ToolStep) -> _Request:
        changes = self._see(step.call) if step.call else None
        is_new, checks_a_change = changes is None, changes is not None and changes < self._changes
        wording = step.wording
        names_more = not wording or None in [self._see((step.tool, name)) for name in minhashes(wording.names)]
        if not (wording and wording.words):
            return _Request(is_new, checks_a_change, names_more, frozenset(), False, False, False)
        earlier = self._wordings[step.tool]
        words = [other.words for other in earlier]
        is_next_of_a_list = fills_a_slot(wording.words, words) or (names_more and words[-1:] == [wording.words])
        asks_again = (step.inspects or rewords(wording, earlier)) and not is_next_of_a_list
        earlier.append(wording)
        has_old_words = self._see(wording.words) is not None
        own = minhashes(wording.words)
        return _Request(is_new, checks_a_change, names_more, own, has_old_words, is_next_of_a_list, asks_again)

    def _see(self, key: object) -> int | None:
        """Returns the number of changes at which it was last seen."""
        last = self._seen[key]
        self._seen.remember(key, self._changes)
        return last


def _of_long_result(step: ToolStep, request: _Request, news: News) -> News:
    """It is not exactly as any before."""
    asks_for_more = step.enters_a_value or (request.words and news.share and not request.asks_again)
    if asks_for_more and request.names_more and not request.has_old_words:
        return news.at_least(STEP_FORWARD)
    if not (request.is_new or step.looks or step.is_command or step.failed):
        return news.at_least(ENOUGH_NEWS)  # a move in a game changes little of the board
    is_new_command = request.is_new and step.is_command and not step.inspects
    return news.at_least(COMMAND_FACTOR * news.share) if is_new_command else news


def _of_short_result(step: ToolStep, outcome: Outcome, request: _Request, news: News, *, is_new: bool) -> News | None:
    """Its words are too few to tell by their share. It is new as a whole, or else it depends on the call."""
    if request.is_new and not (request.names_more or request.words or step.failed):
        return None  # the same press at another place, which the result may quote
    if is_new:
        return news.at_least(STEP_FORWARD)
    is_about_a_new_thing = request.names_more and (step.looks or step.inspects or outcome.missing)
    is_in_vain = request.asks_again if request.is_new else step.looks or step.writes or step.is_command
    if is_in_vain or (step.has_error and not is_about_a_new_thing):
        return news._replace(share=0)
    # A few ids may well be missing, and a few searches find nothing. Dozens in a row mean that something is wrong.
    finds_nothing = step.looks and request.words and not (request.names_more or request.is_next_of_a_list)
    return News(ENOUGH_NEWS / 2, news.size) if finds_nothing or (step.has_error and not step.inspects) else None
