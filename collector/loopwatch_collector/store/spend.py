"""What the model calls in the totals cost, by subject."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.figures import ENVIRONMENT, SERVICE
from loopwatch_collector.store.totals import BUCKET, LATEST, SLICE_MS

_OWN = "arrayFirst(each -> each.attribute = {by:String}, call_subjects)"
_OWN_NAME = f"nullIf(tupleElement({_OWN}, 'name'), '')"
# The stored user or conversation stands for a call that has no subject under that attribute.
NAMES = {
    "service": SERVICE,
    "model": "called",
    "user": f"coalesce({_OWN_NAME}, own_user, user)",
    "conversation": f"coalesce({_OWN_NAME}, own_conversation, conversation)",
}
PARTS = {"slice": f"intDiv(first_received_ms, {SLICE_MS})", "minute": f"intDiv(at_ms, {BUCKET * 1000}) * {BUCKET}"}


@dataclass(frozen=True)
class SpendFilter:
    by: str  # as `spend_by` gives it
    service: str  # regular expressions
    environment: str


def spend_rows(
    database: Database,
    wanted: SpendFilter,
    since: float,
    until: float,
    part: Literal["slice", "minute"],
    slices: Collection[int] = (),
) -> list[Row]:
    """A row for each subject, service, environment and part. Given `slices`, only those are read.

    The `key` is empty for what has a column of its own, and both it and `name` for calls with no subject.
    """
    name = NAMES.get(wanted.by) or f"tupleElement({_OWN}, 'name')"
    key = "''" if wanted.by in NAMES else f"tupleElement({_OWN}, 'key')"
    within = (f"first_received_ms BETWEEN {each * SLICE_MS:d} AND {(each + 1) * SLICE_MS - 1:d}" for each in slices)
    sql = f"""SELECT {key} AS key, {name} AS subject, {SERVICE} AS its_service, {ENVIRONMENT} AS its_environment,
            {PARTS[part]} AS part, sum(cost) AS usd, count() AS calls, countIf(no_price) AS unpriced,
            min(at_ms) / 1000 AS first
        FROM trace_totals FINAL
        ARRAY JOIN models.model AS called, models.received_ms AS at_ms, models.cost_usd AS cost,
            models.unpriced AS no_price, models.subjects AS call_subjects, models.service AS own_service,
            models.environment AS own_environment, models.user AS own_user, models.conversation AS own_conversation
        WHERE ({" OR ".join(within) or "true"}) AND received_ms >= {{since:UInt64}}
            AND at_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
            AND match(its_service, {{service:String}}) AND match(its_environment, {{environment:String}})
        GROUP BY key, subject, its_service, its_environment, part"""
    sql = f"""SELECT * EXCEPT (its_service, its_environment), its_service AS service, its_environment AS environment
        FROM ({sql}) {LATEST}"""
    scope = {"by": wanted.by, "service": wanted.service, "environment": wanted.environment}
    return database.rows(sql, since=ms(max(since, 0)), until=ms(until), **scope)
