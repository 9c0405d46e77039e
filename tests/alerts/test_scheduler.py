"""What the scheduler adds to APScheduler. The waits are generous, and nothing asserts how quickly a job runs."""

import logging
import threading
import time
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from loopwatch_alerts.engine.runtime.scheduler import Scheduler
from tests.support.servers import eventually
from tests.support.story import loop

NEVER = 3600


@pytest.fixture
def scheduler():
    scheduler = Scheduler()
    yield scheduler
    scheduler.stop()


@pytest.mark.parametrize("step", [timedelta(hours=-1), timedelta(days=3650)])
def test_jobs_go_on_while_the_clock_keeps_stepping(scheduler, monkeypatch, step):
    runs = []

    class Stepping(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + step * min(len(runs), 5)

    for module in ("apscheduler.schedulers.base", Scheduler.__module__):
        monkeypatch.setattr(f"{module}.datetime", Stepping)
    scheduler.add("step the clock", 0.01, lambda: runs.append(1))
    scheduler.start()
    eventually(lambda: len(runs) > 5)


def test_wakes_that_come_while_a_job_runs_lead_to_one_more_run_and_no_log_line(scheduler, caplog):
    runs, gate = [], threading.Event()
    caplog.set_level(logging.INFO)
    scheduler.add("slow", NEVER, lambda: (runs.append(1), gate.wait()))
    scheduler.start()
    eventually(lambda: runs)
    for _ in range(5):
        scheduler.wake("slow")
        time.sleep(0.01)
    assert len(runs) == 1
    gate.set()
    eventually(lambda: len(runs) == 2)
    time.sleep(0.1)
    assert (len(runs), caplog.records) == (2, [])


def test_woken_runs_keep_their_distance(scheduler):
    began = []
    scheduler.add("tick", NEVER, lambda: began.append(time.monotonic()), min_wake_gap=0.2)
    scheduler.start()
    eventually(lambda: scheduler.wake("tick") or len(began) >= 4)
    assert all(later - earlier > 0.1 for earlier, later in pairwise(began[1:]))


def test_a_job_can_ask_for_its_own_next_run(scheduler):
    runs = []
    scheduler.add("send", NEVER, lambda: (runs.append(1), scheduler.wake("send", delay=0.01)))
    scheduler.start()
    eventually(lambda: len(runs) > 3)


def test_jobs_that_hang_hold_up_no_other(scheduler):
    gate, ran = threading.Event(), threading.Event()
    for number in range(30):
        scheduler.add(f"hang {number}", NEVER, gate.wait)
    scheduler.start()
    scheduler.add("quick", NEVER, ran.set)
    has_run = ran.wait(10)
    gate.set()
    assert has_run


def test_stopping_waits_for_a_job_even_if_it_wakes_another(scheduler):
    steps = []

    def job():
        steps.append("began")
        eventually(lambda: scheduler.is_stopping)
        time.sleep(0.05)
        scheduler.wake("other")
        steps.append("ended")

    scheduler.add("other", NEVER, lambda: None)
    scheduler.add("job", NEVER, job)
    scheduler.start()
    eventually(lambda: steps)
    scheduler.stop()
    assert steps == ["began", "ended"]


def test_it_needs_no_local_time_zone(monkeypatch):
    monkeypatch.setenv("TZ", "Nowhere/Land")
    scheduler, ran = Scheduler(), threading.Event()
    scheduler.add("job", NEVER, ran.set)
    scheduler.start()
    has_run = ran.wait(10)
    scheduler.stop()
    assert has_run


def test_new_spans_wake_the_engine_and_its_alert_wakes_the_sender(start, monkeypatch):
    monkeypatch.setattr("loopwatch_alerts.engine.runtime.alerting.TICK_INTERVAL", NEVER)
    server, ticked = start(), threading.Event()
    tick = server.alerting.runs.tick
    monkeypatch.setattr(server.alerting.runs, "tick", lambda: (tick(), ticked.set())[0])
    server.alerting.start(judges=True)
    assert ticked.wait(10)
    server.post(loop())
    server.alerting.runs.on_spans()
    eventually(lambda: server.hook.alerts)
