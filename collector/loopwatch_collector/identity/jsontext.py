"""JSON read without rounding, and written in one canonical form."""

import json
from decimal import Decimal
from typing import Any, Final

import msgspec

NOT_JSON: Final = object()
MAX_INTEGER_DIGITS = 310  # digits, past any float; writing out 1e9999 would turn six bytes into ten thousand


def _exact_number(text: str) -> int | Decimal:
    """1.50 and 15e-1 become one Decimal, 3.0 becomes 3. Decimal.normalize would round to 28 digits."""
    if text[-1] != "0" and "e" not in text and "E" not in text:  # most floats are already in their shortest form
        return Decimal(text)
    sign, digits, exponent = Decimal(text).as_tuple()
    spelled = "".join(map(str, digits))
    significant = spelled.rstrip("0")
    if not significant:
        return 0
    power = int(exponent) + len(spelled) - len(significant)
    number = Decimal(f"{'-' * sign}{significant}e{power}")
    return int(number) if 0 <= power <= MAX_INTEGER_DIGITS - len(significant) else number


_decode = msgspec.json.Decoder(float_hook=_exact_number).decode
_encode = msgspec.json.Encoder(order="sorted", decimal_format="number", enc_hook=str).encode


def parse(text: str) -> Any:
    """The value of a JSON text, or NOT_JSON."""
    try:
        try:
            return _decode(text)
        except ValueError:
            # Python's own writer emits NaN and lone surrogates, which msgspec refuses.
            if not text.startswith(("{", "[", '"')):
                return NOT_JSON
            return json.loads(text, parse_float=_exact_number, parse_constant=lambda name: f"\0{name}")
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON


def parsed(value: Any) -> Any:
    """Attributes hold structures as JSON text or as they are."""
    return parse(value) if isinstance(value, str) else value


def canonical_json(value: Any) -> bytes:
    """The canonical JSON of a value that came from `parse`."""
    try:
        return _encode(value)
    except (UnicodeEncodeError, TypeError):  # a lone surrogate, or keys that are not text
        return json.dumps(value, sort_keys=True, default=str).encode()


def exact(structure: Any) -> Any:
    """A structure with its numbers as `parse` would give them."""
    return parse(canonical_json(structure).decode())


def printable(text: str) -> str:
    """Text that can be encoded: a lone surrogate becomes its escape."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
