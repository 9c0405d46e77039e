"""When each version of a service was running."""

from loopwatch_collector.store.database import Database, Row, ms

AWAY_MS = 120_000  # others that ran for less are the alternation of a rolling deploy
# A version that keeps coming and going shares the traffic, as beside a canary. It was away only if much went to others.
FEW_TURNS, MANY_EXPORTS = 3, 20
# Traces are put in slots to bound the work: fine ones in the range that is asked about, and coarse ones around it.
MINUTE, HOUR, MAX_SLOTS = 60, 3600, 3000

_OWN = "PARTITION BY service, environment, version ORDER BY began"
_SO_FAR = "ROWS UNBOUNDED PRECEDING"
# A service runs in its own traces, and as a guest in those of others.
_SEEN = """(SELECT service, environment, version, first_received_ms AS at FROM trace_totals WHERE version != ''
    UNION ALL SELECT guest.1, guest.2, guest.3, guest.4 FROM trace_totals ARRAY JOIN guest_versions AS guest)"""
_SLOTS = f"""SELECT service, environment, version, min(at) AS began, max(at) AS ended, uniqExact(at) AS exports
    FROM {_SEEN} WHERE (service, environment) IN (
        SELECT service, environment FROM {_SEEN}
        WHERE ({{service:String}} = '' OR service = {{service:String}})
            AND ({{environment:String}} = '' OR environment = {{environment:String}})
        GROUP BY service, environment HAVING uniqExact(version) > 1
    ) GROUP BY service, environment, version,
        at - at % if(at BETWEEN {{since:UInt64}} AND {{until:UInt64}}, {{fine:UInt64}}, {{coarse:UInt64}})"""
# Within one turn of a version, the count of what the other versions have sent stands still.
_TURNS = f"""SELECT service, environment, version, others, min(began) AS first, max(ended) AS last FROM (
        SELECT *, sum(exports) OVER (PARTITION BY service, environment ORDER BY began, version {_SO_FAR})
            - sum(exports) OVER ({_OWN} {_SO_FAR}) AS others
        FROM ({_SLOTS})
    ) GROUP BY service, environment, version, others"""
_HANDED_OVER = f"""SELECT *, greatest(last, leadInFrame(first) OVER (
        PARTITION BY service, environment ORDER BY first, version ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING
    )) AS handed_over FROM ({_TURNS})"""
_STRETCHES = f"""SELECT service, environment, version, stretch[1].1 / 1000 AS began, stretch[-1].2 / 1000 AS ended
    FROM (
        SELECT service, environment, version, arraySort(groupArray((first, last, others, handed_over))) AS turns
        FROM ({_HANDED_OVER}) GROUP BY service, environment, version
    ) ARRAY JOIN arraySplit(
        (turn, before, count) -> turn.1 - before.4 >= {AWAY_MS}
            AND (count <= {FEW_TURNS} OR turn.3 - before.3 >= {MANY_EXPORTS}),
        turns, arrayRotateRight(turns, 1), arrayWithConstant(length(turns), length(turns))
    ) AS stretch ORDER BY began, version"""


def version_stretches(database: Database, service: str, environment: str, since: float, until: float) -> list[Row]:
    """Each time that a version ran without being away, oldest first, wherever there has been more than one version."""
    fine = max(MINUTE, (until - since) // MAX_SLOTS)
    times = {"since": ms(since - HOUR), "until": ms(until + HOUR), "fine": ms(fine), "coarse": ms(max(HOUR, fine))}
    return database.rows(_STRETCHES, service=service, environment=environment, **times)
