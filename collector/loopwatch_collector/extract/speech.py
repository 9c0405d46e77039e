"""Reduces what a model said in words to facts."""

import re
from collections.abc import Sequence

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.repetition import repetition_in
from loopwatch_collector.identity.hashing import Hasher, encoded, is_withheld
from loopwatch_collector.model.facts import Speech

MAX_COURTESY_LENGTH, MIN_DOCUMENT_LENGTH = 240, 1000  # characters

_COUNTER = re.compile(r"(?i)\b(?:round|turn|iteration|attempt) #?\d{1,6}\b")
_COURTESY = re.compile(
    r"thank|welcome|pleasure|goodbye|\bbye\b|take care|(?:great|wonderful|nice|good) day|all the best|next time"
    r"|likewise|danke|gern geschehen|merci|gracias|de nada|obrigad|grazie|спасибо"
    r"|谢谢|感谢|不客气|再见|ありがとう|どういたしまして|감사",
    re.IGNORECASE,
)
_REQUEST_OR_DATA = re.compile(r"[?\uff1f\d`:\"]|\bplease\b", re.IGNORECASE)


def read_speech(hasher: Hasher, output: Sequence[Message]) -> Speech | None:
    """None when the text was withheld, or when there is only a tool call."""
    text = "\n".join([message.text for message in output if message.role == "assistant"]).strip()
    repeats = found.times if (found := repetition_in(output)) else 0
    if not text:
        is_silent = not any(message.calls or message.results or message.text.strip() for message in output)
        return Speech(repeats=repeats) if is_silent or repeats else None
    data = encoded(text)
    if len(data) < 80 and is_withheld(data):
        return None
    words, numbers = hasher.words_and_numbers(encoded(_COUNTER.sub("", text)))
    is_courtesy = (
        len(text) <= MAX_COURTESY_LENGTH and bool(_COURTESY.search(text)) and not _REQUEST_OR_DATA.search(text)
    )
    is_document, is_json = len(text) >= MIN_DOCUMENT_LENGTH, text.startswith(('{"', "{\n", "```json"))
    return Speech(hasher.hash(data), words, numbers, is_document, is_json, is_courtesy, repeats)
