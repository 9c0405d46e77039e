"""Records when and in which trace each write was made. The rows share `trace_keys`, but join no traces."""

from collections.abc import Iterator, Mapping

from loopwatch_collector.store.database import Database, chunks, ms, number_array
from loopwatch_collector.store.erasures import key_digest
from loopwatch_collector.store.runs import KEY_LOOK_BACK, KeyRow

KIND = "s"
KEYS_AT_ONCE = 1000
# Of each key: every row within its stretch of time, and the nearest on either side.
_AROUND = """WITH transform(key, {keys:Array(UInt64)}, {firsts:Array(UInt64)}, toUInt64(0)) AS first,
        transform(key, {keys:Array(UInt64)}, {lasts:Array(UInt64)}, toUInt64(0)) AS last
    SELECT key, start_s, trace_id FROM trace_keys
    WHERE key IN {keys:Array(UInt64)} AND received_ms BETWEEN {since:UInt64} AND {until:UInt64}
    GROUP BY key, start_s, trace_id
    ORDER BY key, if(start_s < first, first - start_s, start_s - first),
        if(start_s < first, '', trace_id), trace_id DESC
    LIMIT {nearest:UInt32} BY key, start_s < first, if(start_s BETWEEN first AND last, (start_s, trace_id), (0, ''))"""


def write_record_row(key: str, second: int, trace_id: str, service: str, received: float) -> KeyRow:
    return KeyRow(key_digest(KIND + key), trace_id, service, ms(received), second, second)


def write_records_around(
    database: Database, stretches: Mapping[str, tuple[int, int]], nearest: int, received: tuple[float, float]
) -> Iterator[tuple[str, int, str]]:
    """Each is a key, a second and a trace. A stretch is a first and a last second, on the senders' clocks."""
    keys = {key_digest(KIND + key): key for key in stretches}
    for some in chunks(keys, KEYS_AT_ONCE):
        firsts, lasts = zip(*(stretches[keys[digest]] for digest in some), strict=True)
        rows = database.rows(
            _AROUND,
            keys=number_array(some),
            firsts=number_array(firsts),
            lasts=number_array(lasts),
            nearest=nearest,
            since=ms(received[0] - KEY_LOOK_BACK),
            until=ms(received[1] + KEY_LOOK_BACK),
        )
        yield from ((keys[row["key"]], row["start_s"], row["trace_id"]) for row in rows)
