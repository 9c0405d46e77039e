"""Parses and formats durations such as `30s` and `2h`."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
MAX_DURATION = 10 * 365 * UNITS["d"]
FOR_PEOPLE = "for people"  # a serialization context that gives `2h` in place of `7200.000s`
_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?([wdhms])(?:ays?|ours?|rs?|in(?:ute)?s?|ec(?:ond)?s?|eeks?)? ?"


def parse_duration(given: object) -> float:
    text = str(given).strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError("give a number and a unit, such as 30s, 5m, 2h or 7d")
    seconds = sum(float(number) * UNITS[unit] for number, unit in re.findall(_PART, text))
    if not 0 < seconds <= MAX_DURATION:
        raise ValueError("give a time above zero and within ten years")
    return seconds


def format_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhm" if seconds >= UNITS[unit] and seconds % UNITS[unit] == 0), "s")
    return f"{seconds / UNITS[unit]:g}{unit}"


def _serialize(seconds: float, info: SerializationInfo) -> str:
    """Stored alerts hold a hash of the serialized settings, so the default form must not change."""
    return format_duration(seconds) if info.context == FOR_PEOPLE else f"{seconds:.3f}s"


Duration = Annotated[float, BeforeValidator(parse_duration), PlainSerializer(_serialize)]
