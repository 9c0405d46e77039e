"""What expires when, also on a full disk and after downtime."""

import pytest

from loopwatch_alerts.store.stores import SCHEMAS
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.migrations import migrate, pending_steps
from loopwatch_collector.store.upkeep import DAY
from tests.support.disks import disk_with_free
from tests.support.story import loop

HOUR, MEBIBYTE = 3600, 2**20


def has_content(server, story):
    return bool(server.stores.spans.content_of([story.trace_id]))


def test_content_goes_within_the_hour_also_from_a_part_that_it_shares(start):
    server, older, newer = start(retention={"content_days": 0.25}), loop(), loop()
    server.send(older).wait(2 * HOUR).send(newer).stores.database.command("OPTIMIZE TABLE span_content FINAL")
    server.wait(5 * HOUR).alerting.expire()
    assert (has_content(server, older), has_content(server, newer)) == (False, True)


@pytest.mark.parametrize("restarts", [False, True])
def test_days_that_expire_while_the_disk_is_full_are_dropped_and_ingest_goes_on(start, restarts):
    server, old, unjudged = start(), loop(), loop()
    server.send(old).wait(3 * DAY).send(loop()).alerting.expire()
    server.post(unjudged)
    with disk_with_free(server.stores, lambda: MEBIBYTE if has_content(server, old) else 100 * MEBIBYTE):
        with pytest.raises(StoreError, match="under the floor"):
            server.judge()
        assert server.http.post("/v1/traces", json=loop().otlp()).status_code == 503
        server.now += 4.5 * DAY
        if restarts:
            server.restart()
        server.alerting.expire()
        assert len(server.send(loop()).hook.alerts) == 4 and has_content(server, unjudged)
        assert server.get("/healthz")["problems"] == []


def test_the_reserve_is_given_up_only_to_drop_from_a_disk_with_no_room_at_all(start, stores):
    server, reserve = start().send(story := loop()).wait(10), stores.database.folder.path / "reserve"
    with disk_with_free(stores, lambda: 0):
        assert reserve.stat().st_size == 4 * MEBIBYTE
        stores.upkeep.expire(server.now + 9 * DAY, 7, 30)
        assert not reserve.exists() and not has_content(server, story)
    assert reserve.exists()


def test_on_a_full_disk_an_upgrade_adds_columns_but_rewrites_no_rows(stores):
    database = stores.database
    database.delete("schema_versions", "part = 'spans' AND version = 5")
    with disk_with_free(stores, lambda: 3 * MEBIBYTE):
        assert migrate(database, SCHEMAS) and not pending_steps(database, SCHEMAS)
        with pytest.raises(StoreError, match="under the floor"):
            migrate(database, {**SCHEMAS, "spans": [*SCHEMAS["spans"], ["ALTER TABLE notes DELETE WHERE 0"]]})


def test_downtime_that_the_machine_saw_pass_counts_at_once(start):
    server = start().send(story := loop()).wait(10)
    server.alerting.expire()
    server.now += 10 * DAY
    server.restart()
    server.wait(1).alerting.expire()
    assert not has_content(server, story)


def test_a_jump_late_in_the_day_of_doubt_about_another_gets_a_day_of_its_own(start):
    server = start().send(story := loop()).wait(10).step(2 * DAY)
    server.wait(1).alerting.expire()
    server.wait(0.9 * DAY).alerting.expire()
    server.step(20 * DAY).restart()
    server.wait(0.2 * DAY).alerting.expire()
    assert has_content(server, story)
    server.wait(DAY).alerting.expire()
    assert not has_content(server, story)
