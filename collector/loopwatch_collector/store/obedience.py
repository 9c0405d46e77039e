"""Which services have a guard that obeys orders, and what one has spent since it was paused."""

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import CALLS, LATEST

ORDER_DELAY = 2  # seconds for an order to reach a guard, and for a call that has just ended to reach the server


def guarded_services(database: Database, since: float) -> dict[str, bool]:
    """Those whose spans show a guard, and whether any of its guards obeys orders."""
    sql = f"""SELECT guard.service AS guarded, max(guard.obeys) AS obeys
        FROM trace_totals ARRAY JOIN guards AS guard WHERE received_ms >= {{since:UInt64}} GROUP BY guarded {LATEST}"""
    return {row["guarded"]: bool(row["obeys"]) for row in database.rows(sql, since=ms(max(since, 0)))}


def calls_after_pause(database: Database, service: str, paused_at: float) -> Row:
    """The count, cost and last time of its model calls. A guarded run may finish the call that it was in."""
    sql = f"""SELECT count() AS calls, sum(late.2) AS usd, max(late.1) / 1000 AS last_at FROM (
            SELECT arraySlice(arraySort(groupArray((received_ms, cost_usd))), 1 + max(was_under_way)) AS late_calls
            FROM (
                SELECT trace_id, received_ms, cost_usd, trace_id IN (
                    SELECT trace_id FROM trace_totals FINAL
                    WHERE received_ms >= {{since:UInt64}} AND has(guards, ({{service:String}}, true))
                        AND received_ms - (end_ns - start_ns) / 1e6 < {{heard:UInt64}}
                ) AS was_under_way
                FROM {CALLS} AND received_ms > {{since:UInt64}} AND NOT is_tool AND service = {{service:String}}
            ) WHERE received_ms > {{heard:UInt64}} OR NOT was_under_way GROUP BY trace_id
        ) ARRAY JOIN late_calls AS late {LATEST}"""
    return database.rows(sql, service=service, since=ms(paused_at), heard=ms(paused_at + ORDER_DELAY))[0]
