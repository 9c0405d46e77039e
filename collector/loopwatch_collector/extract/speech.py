"""Reduces what a model said in words to facts."""

import re
from collections.abc import Sequence

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.hashing import Hasher, encoded, is_withheld
from loopwatch_collector.model.facts import Speech

FEWEST_REPEATS = 8
SHORTEST_CHANT = 1500  # characters
SHORTEST_WORDLESS_CHANT = 6000  # a rule, a table's padding or a grid of zeros can be long and meant
PROBE = 48
LONGEST_COURTESY, SHORTEST_DOCUMENT = 240, 1000  # characters

_COUNTER = re.compile(r"(?i)\b(?:round|turn|iteration|attempt) #?\d{1,6}\b")
_LIST_NUMBER = re.compile(r"(?m)^ {0,8}\d{1,6}[.)] ")
_COURTESY = re.compile(
    r"thank|welcome|pleasure|goodbye|\bbye\b|take care|(?:great|wonderful|nice|good) day|all the best|next time"
    r"|likewise|danke|gern geschehen|merci|gracias|de nada|obrigad|grazie|спасибо"
    r"|谢谢|感谢|不客气|再见|ありがとう|どういたしまして|감사",
    re.IGNORECASE,
)
_BUSINESS = re.compile(r"[?\uff1f\d`:\"]|\bplease\b", re.IGNORECASE)


def read_speech(hasher: Hasher, output: Sequence[Message]) -> Speech | None:
    """None when the text was withheld, or when there is only a tool call."""
    text = "\n".join([message.text for message in output if message.role == "assistant"]).strip()
    if not text:
        is_silent = not any(message.calls or message.results or message.text.strip() for message in output)
        return Speech() if is_silent else None
    data = encoded(text)
    if len(data) < 80 and is_withheld(data):
        return None
    words, numbers = hasher.words_and_numbers(encoded(_COUNTER.sub("", text)))
    is_courtesy = len(text) <= LONGEST_COURTESY and bool(_COURTESY.search(text)) and not _BUSINESS.search(text)
    repeats = _most_repeats(_LIST_NUMBER.sub("", text)) if len(text) >= SHORTEST_CHANT else 0
    return Speech(hasher.hash(data), words, numbers, len(text) >= SHORTEST_DOCUMENT, is_courtesy, repeats)


def _most_repeats(text: str) -> int:
    """How often one passage follows itself. Code and lists repeat much too, but never without a change between."""
    most = 0
    for eighth in range(2, 9) if len(text) >= SHORTEST_CHANT else ():
        end = len(text) * eighth // 8 - 17 * eighth  # or all could fall on one place in the passage
        before = text.rfind(text[end - PROBE : end], 0, end - 1)
        if before >= 0:
            passage = text[before + PROBE : end]
            shortest = SHORTEST_CHANT if any(map(str.isalpha, passage)) else SHORTEST_WORDLESS_CHANT
            if passage * max(FEWEST_REPEATS, shortest // len(passage)) in text:
                most = max(most, text.count(passage.strip() or passage))
    return most
