"""Reduces a prompt to what rules need: its latest user text and the tool results at its end."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.extract.dialects.common import label
from loopwatch_collector.extract.merging import merged
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import Hasher, encoded, name_digest
from loopwatch_collector.identity.numbering import without_numbering
from loopwatch_collector.identity.volatile import stable_text
from loopwatch_collector.model.facts import Answer, Prompt, UserText

MAX_SENDERS = 16
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
_URGES_ON = re.compile(r"continue|proceed|keep going|go on|\bdone\b|finished", re.IGNORECASE)
MAX_QUESTION_LENGTH = 2000
GUARD_NOTICE = "Notice from Loopwatch: "


def digest_prompt(hasher: Hasher, messages: Sequence[Message]) -> Prompt:
    if messages and not messages[-1].results and messages[-1].text.startswith(GUARD_NOTICE):
        messages = messages[:-1]  # no person sent it, and no history keeps it
    calls = tail = answered = 0
    size, stacked = len(messages), None
    latest: dict[str, int] = {}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            answered = index + 1
            if message.calls:
                calls, tail = calls + len(message.calls), index
            elif latest and _are_stacked(messages[index - 1], message):  # with no user before, they answer nothing
                stacked = index
        elif message.results:
            answered = index + 1
            size += bool(message.text and _text_beside_results(message))
            if not calls and not message.results[0].call_id:
                tail = index  # smolagents keeps no calls in its prompt, and one message for a turn's results
        elif message.role == "user" and message.text:
            latest[message.name] = index
    users = []
    for index in sorted(latest.values())[-MAX_SENDERS:]:
        user = messages[index]
        nth = 1 + len([1 for earlier in messages[:index] if earlier.role == "user" and earlier.text == user.text])
        sender = name_digest(label(user.name)) if user.name else ""
        text = UserText(hasher.hash(encoded(user.text)), sender, nth, unanswered=index >= answered)
        if index == len(messages) - 1:
            text = _with_sketch(hasher, text, user.text, bool(answered and messages[answered - 1].results))
        users.append(text)
    if messages and (beside := _text_beside_results(messages[-1])):
        users.append(UserText(hasher.hash(encoded(beside)), unanswered=True))
    in_id = {
        call.call_id: label(call.name)
        for message in messages[tail : tail + 1]
        for call in message.calls
        if call.name in call.call_id
    }
    results = [result for message in messages[tail:] for result in message.results]
    answers = tuple(
        Answer(label(call_id), read_outcome(hasher, result.value, failed=result.failed), in_id.get(call_id, ""))
        for result, call_id in zip(results, _ids_answered(results, messages[tail].calls if calls else ()), strict=True)
    )
    both = None if stacked is None else hasher.hash(encoded(messages[stacked - 1].text + messages[stacked].text))
    return Prompt(size, calls, tuple(users), answers, both)


def earlier_call(messages: Sequence[Message]) -> str:
    """A random id from the last turn but one. Calls before the user's message may be examples that all runs share."""
    turns = 0
    for message in reversed(messages):
        if message.role == "user" and not message.results and not message.text.startswith(GUARD_NOTICE):
            break
        turns += bool(message.calls)
        if turns == 2:
            return next((label(call.call_id) for call in message.calls if is_random(call.call_id, call.name)), "")
    return ""


def _with_sketch(hasher: Hasher, facts: UserText, text: str, follows_results: bool) -> UserText:
    facts = replace(facts, asks=_is_a_question(text), words=hasher.words(encoded(text)))
    if not follows_results:
        return facts
    stable = encoded(stable_text(text))
    return replace(
        facts, stable_hash=hasher.hash(stable), phrases=hasher.words_or_phrases(without_numbering(stable))[1]
    )


def _is_a_question(text: str) -> bool:
    return len(text) <= MAX_QUESTION_LENGTH and bool(_QUESTION_MARK.search(text)) and not _URGES_ON.search(text)


def _ids_answered(results: Sequence[MessageResult], calls: Sequence[MessageCall]) -> list[str]:
    """Some instrumentors leave a result's id out. Results come in the order of their calls, whose ids join traces."""
    ids = [result.call_id for result in results]
    if any(ids) or len(ids) != len(calls) or not all(is_random(call.call_id, call.name) for call in calls):
        return ids
    return [call.call_id for call in calls]


def _text_beside_results(message: Message) -> str:
    """Anthropic's API puts a user's text in the message of the results. Frameworks add notes and counters there."""
    if not message.text or message.role != "user" or not message.results:
        return ""
    return "" if message.text.lstrip().startswith(("<", "[")) else re.sub(r"\d+", "", message.text).strip()


def _are_stacked(earlier: Message, later: Message) -> bool:
    # Under different names they are two agents' answers.
    same_speaker = earlier.role == "assistant" and earlier.name == later.name
    return same_speaker and not earlier.calls and bool(earlier.text.strip() and later.text.strip())


def join_prompts(pieces: Sequence[Prompt]) -> Prompt:
    """The prompt that arrived as one log record a message."""
    answers: list[Answer] = []
    latest: dict[str, tuple[int, UserText]] = {}  # of each sender, with the index of its piece
    times: Counter[str] = Counter()
    last_answer = -1
    for index, piece in enumerate(pieces):
        if piece.calls:
            answers.clear()
        answers += piece.answers
        for text in piece.users:
            times[text.hash] += 1
            latest.pop(text.sender, None)
            latest[text.sender] = index, replace(text, nth=times[text.hash])
        last_answer = last_answer if piece.users else index
    return merged(
        pieces[::-1],
        size=sum(piece.size for piece in pieces),
        calls=sum(piece.calls for piece in pieces),
        users=tuple(replace(text, unanswered=index > last_answer) for index, text in latest.values()),
        answers=tuple(answers),
    )
