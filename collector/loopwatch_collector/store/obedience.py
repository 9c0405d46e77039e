"""Which services have a guard that obeys orders, and what one has spent since it was paused."""

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.figures import SERVICE
from loopwatch_collector.store.totals import LATEST

ORDER_DELAY = 2  # seconds for an order to reach a guard, and for a call that has just ended to reach the server


def guarded_services(database: Database, since: float) -> dict[str, bool]:
    """Those whose spans show a guard, and whether any of its guards obeys orders."""
    sql = f"""SELECT guard.service AS guarded, max(guard.obeys) AS obeys
        FROM trace_totals FINAL ARRAY JOIN guards AS guard
        WHERE received_ms >= {{since:UInt64}} GROUP BY guarded {LATEST}"""
    return {row["guarded"]: bool(row["obeys"]) for row in database.rows(sql, since=ms(max(since, 0)))}


def calls_after_pause(database: Database, service: str, paused_at: float) -> Row:
    """The count, cost and last time of its model calls. A guarded run may finish the call that it was in."""
    sql = f"""SELECT count() AS calls, if(countIf(late.3) > 0, sum(late.2), NULL) AS usd, max(late.1) / 1000 AS last_at
        FROM (
            SELECT arraySlice(arraySort(groupArray((at_ms, cost, priced))), 1 + max(was_under_way)) AS late_calls
            FROM (
                SELECT trace_id, at_ms, cost, priced, has(guards, ({{service:String}}, true))
                    AND received_ms - (end_ns - start_ns) / 1e6 < {{heard:UInt64}} AS was_under_way
                FROM trace_totals FINAL ARRAY JOIN models.service AS own_service, models.received_ms AS at_ms,
                    models.cost_usd AS cost, models.priced AS priced
                WHERE received_ms >= {{since:UInt64}} AND {SERVICE} = {{service:String}}
                    AND at_ms > if(was_under_way, {{heard:UInt64}}, {{since:UInt64}})
            ) GROUP BY trace_id
        ) ARRAY JOIN late_calls AS late {LATEST}"""
    return database.rows(sql, service=service, since=ms(paused_at), heard=ms(paused_at + ORDER_DELAY))[0]
