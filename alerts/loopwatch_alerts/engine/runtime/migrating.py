"""Makes a store ready for use. Of the servers that start together on one database, one at a time migrates it."""

import logging
import time
from contextlib import suppress
from functools import partial

from loopwatch_alerts.engine.runtime import lease
from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.claims import ClaimStore
from loopwatch_alerts.store.schema import NOTES
from loopwatch_alerts.store.stores import SCHEMAS
from loopwatch_collector.store.cluster import check_cluster
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.migrations import migrate, pending_steps, render

logger = logging.getLogger("loopwatch")


def prepare_store(database: Database) -> None:
    database.wait_until_awake()
    if database.folder:  # no other process can open it
        migrate(database, SCHEMAS)
        return
    check_cluster(database)
    if pending_steps(database, SCHEMAS):
        database.command(render(NOTES, database))
        _migrate_under_claim(database)


def _migrate_under_claim(database: Database) -> None:
    claim, renewing = lease.Lease(ClaimStore(database, "migration"), Clock(time.time, time.monotonic)), Scheduler()
    renewing.add("renew the claim to migrate", lease.RENEW_EVERY, partial(claim.renew, 0.0))
    renewing.start()
    try:
        _take(claim)
        # Another server may go on from where this one lost its claim, so what is left to do is read anew.
        while not migrate(database, SCHEMAS, lambda: claim.is_held):
            _take(claim)
    finally:
        renewing.stop()
        with suppress(StoreError):  # it then runs out by itself
            claim.release()


def _take(claim: lease.Lease) -> None:
    if not claim.take():
        logger.info("Waiting for another server to migrate the store")
        while not claim.take():
            time.sleep(lease.LOOK_EVERY)
