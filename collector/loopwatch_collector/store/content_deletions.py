"""Makes it safe to delete content that shares pieces with content that stays.

Two things must happen before a delete. Writers must stop using the pieces that they remember, so the deletion is
recorded, and each writer checks the record after its insert. And a piece that a remaining span uses must outlive its
owner, so it is copied to the latest such span. A crash between the steps leaves at worst a spare copy.
"""

import secrets
from typing import Any

from loopwatch_collector.store.content_schema import IS_PIECE
from loopwatch_collector.store.database import DAY_MS, Database
from loopwatch_collector.store.folder import MEBIBYTE
from loopwatch_collector.store.span_tables import in_day

# It tells apart the rows of each dictionary and of each handover, and is 0 for a span that has no pieces.
_ORIGIN = "bitXor(dictionary, handover)"


def count_deletions(database: Database, day: int) -> int:
    """How often any server has begun to delete content of that day."""
    if database.folder:
        return database.folder.content_deletions[day]
    return int(database.value(f"SELECT count() FROM content_deletions WHERE {in_day(day)}"))


def record_deletion(database: Database, day: int) -> None:
    if database.folder:
        database.folder.content_deletions[day] += 1
    else:
        database.insert("content_deletions", [{"received_ms": day * DAY_MS, "id": secrets.randbits(64)}])


def delete_content(database: Database, where: str, **parameters: Any) -> None:
    """`where` is a condition on the time received, the trace or the service."""
    sql = f"SELECT intDiv(received_ms, {DAY_MS}) AS day FROM span_content WHERE {where} GROUP BY day"
    for day in [row["day"] for row in database.rows(sql, **parameters)]:
        database.delete("span_content", release_content(database, day, where, **parameters), in_day=day, **parameters)


def release_content(database: Database, day: int, where: str, **parameters: Any) -> str:
    """Prepares the deletion of a day's rows that match `where`, and returns the condition to delete by.

    That leaves out pieces which a writer or another deletion stores meanwhile, since nobody has looked for their other
    users. Erasure and retention both come back, and take them then.
    """
    chosen = f"{in_day(day)} AND ({where})"
    sql = f"SELECT DISTINCT {_ORIGIN} AS origin FROM span_content WHERE {chosen} AND dictionary != 0"
    if origins := [row["origin"] for row in database.rows(sql, **parameters)]:
        record_deletion(database, day)
        _hand_over(database, day, where, parameters)
    return f"{chosen} AND {_ORIGIN} IN {[0, *origins]}"


def _hand_over(database: Database, day: int, where: str, parameters: dict[str, Any]) -> None:
    pieces = f"span_content WHERE {in_day(day)} AND {IS_PIECE} AND ({where})"
    new_owners = f"""SELECT dictionary, piece, max((received_ms, trace_id, toString(service))) AS owner
        FROM span_content ARRAY JOIN pieces AS piece
        WHERE {in_day(day)} AND NOT ({where}) AND (dictionary, piece) IN (SELECT dictionary, number FROM {pieces})
        GROUP BY dictionary, piece"""
    copies = f"""(SELECT dictionary, number AS piece, span FROM {pieces}) AS texts
        JOIN ({new_owners}) AS owners USING (dictionary, piece)"""
    if not (size := database.value(f"SELECT sum(length(span)) FROM {copies}", **parameters)):
        return
    # Retention must work under the disk's usual floor too, so this asks only for the room that it takes.
    if database.folder:
        database.folder.release_reserve_if_needed()
    database.require_space(2 + size // MEBIBYTE)
    database.command(
        f"""INSERT INTO span_content (received_ms, trace_id, service, span, dictionary, number, handover)
        SELECT owner.1, owner.2, owner.3, span, dictionary, piece, {1 + secrets.randbelow(2**63):d} FROM {copies}""",
        **parameters,
    )
    database.require_space(1)  # chDB reports success for a write that a full disk cut short
