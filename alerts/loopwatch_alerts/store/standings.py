"""Whether an alert needs someone. It follows from its own history and its problem's, so the two can't disagree."""

from typing import Literal

Standing = Literal[
    "waiting",  # it needs someone
    "own",  # it was acknowledged itself
    "covered",  # its problem's acknowledgement holds for it
    "settled",  # its problem is resolved, or has come back and this alert is from before the fix
]

_LAST_CHANGE = "argMax(action, revision) AS last_action, max(revision) AS last_revision"
_CHANGES = "FROM histories WHERE action != 'noted' AND kind ="
_OF_ALERTS = f"SELECT target, {_LAST_CHANGE} {_CHANGES} 'alert' GROUP BY target"
_OF_PROBLEMS = f"""SELECT target, {_LAST_CHANGE}, maxIf(revision, action = 'reopened') AS reopened,
        argMaxIf(at_ms, revision, action IN ('resolved', 'cleared')) AS resolved_ms
    {_CHANGES} 'problem' GROUP BY target"""
ACKNOWLEDGED_PROBLEMS = f"SELECT target FROM ({_OF_PROBLEMS}) WHERE last_action = 'acknowledged'"
ACKNOWLEDGED_ALERTS = f"SELECT target FROM ({_OF_ALERTS}) WHERE last_action = 'acknowledged'"


def standings(where: str) -> str:
    """A query for the standing of each alert that matches. `outgrown` is a parameter, with the ids of such problems.

    Reopening a problem ends its alerts' own acknowledgements. So does outgrowing an acknowledgement, for the alerts
    that were raised or have changed since.
    """
    return f"""WITH problem_id IN {{outgrown:Array(String)}} AND a.revision > p.last_revision AS has_lapsed,
            p.last_action = 'regressed' AND began_ms > p.resolved_ms AS is_back
        SELECT id, problem_id, service, own.last_revision AS own_revision, p.last_revision AS problem_revision,
            multiIf(
                own.last_action = 'acknowledged'
                    AND own.last_revision > if(has_lapsed OR is_back, p.last_revision, p.reopened), 'own',
                has_lapsed OR is_back OR p.last_action IN ('', 'reopened'), 'waiting',
                p.last_action = 'acknowledged', 'covered',
                'settled'
            ) AS standing
        FROM (
            SELECT id, problem_id, service, revision, began_ms FROM alert_records FINAL
            WHERE state != 'retracted' AND {where}
        ) AS a
        LEFT JOIN ({_OF_PROBLEMS}) AS p ON p.target = a.problem_id
        LEFT JOIN ({_OF_ALERTS}) AS own ON own.target = a.id"""
