"""Counts the values in a protobuf body before it is parsed, which the protobuf library has no way to do.

Measured: 2 MiB of empty spans take 184 MB once parsed, so one request of the largest size could take 6 GB.
"""

from typing import Any

from google.protobuf.message import Message

from loopwatch_collector.otlp.batch import MAX_VALUES, check_count, too_many_values

SAFE_TO_PARSE = 2 * 2**20  # bytes; counting first would slow the usual request
LENGTH_DELIMITED = 2
FIXED_SIZES = {1: 8, 5: 4}
RECORDS = ("spans", "log_records")
MIN_VALUE_BYTES = 2
MAX_DEPTH = 100  # the parser refuses more


def check_size(body: bytes, kind: type[Message]) -> None:
    """Stops at the first thing that it can't read, and leaves that for the parser to report."""
    if len(body) <= SAFE_TO_PARSE:
        return
    position = values = records = 0
    stack: list[tuple[int, Any]] = [(len(body), kind.DESCRIPTOR.fields_by_number)]

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte = body[position]
            position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    try:
        while 0 < len(stack) < MAX_DEPTH:
            end, fields = stack[-1]
            if position >= end:
                stack.pop()
                continue
            number, wire_type = divmod(varint(), 8)
            field = fields.get(number)
            if wire_type == LENGTH_DELIMITED:
                length = varint()
                if is_record := field and field.name in RECORDS:
                    check_count(records := records + 1)
                # Walking a span takes several times as long as reading it, and is needless near the body's end.
                has_room = values + (len(body) - position) // MIN_VALUE_BYTES < MAX_VALUES
                if field and field.message_type and not (is_record and has_room):
                    stack.append((position + length, field.message_type.fields_by_number))
                else:
                    position += length
            elif wire_type in FIXED_SIZES:
                position += FIXED_SIZES[wire_type]
            elif wire_type == 0:
                varint()
            values += 1
            if values > MAX_VALUES:
                raise too_many_values()
    except IndexError:
        return
