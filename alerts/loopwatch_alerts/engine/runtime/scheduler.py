"""Runs repeating jobs on APScheduler, adding early wake-ups, error reports and tolerance of clock steps."""

# mypy: disable-error-code="import-untyped"
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from apscheduler.events import EVENT_JOB_EXECUTED, JobExecutionEvent
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
logging.getLogger("apscheduler").setLevel(logging.ERROR)  # it logs every run, and warns when a job is still running
MAX_THREADS = 1000  # started only as needed; a job that hangs must not leave another without a thread
MAX_SLEEP = 1.0  # seconds between checks for a clock step


class _IntervalFromNow(IntervalTrigger):  # type: ignore[misc]
    """The stock trigger lists every run that was missed, which is millions after the clock steps forward."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + timedelta(seconds=self.interval_length)


@dataclass
class _Job:
    """A job and its timing, in monotonic seconds."""

    function: Callable[[], object]
    interval: float
    min_wake_gap: float
    next_interval_at: float = -math.inf
    wake_at: float = math.inf  # of a wake-up that is still to be served
    no_wake_before: float = -math.inf
    needs_rescheduling: bool = False


class Scheduler(BackgroundScheduler):  # type: ignore[misc]
    """Runs each job at the start, and then at its interval or sooner if woken. A job never overlaps itself."""

    def __init__(self) -> None:
        self.is_stopping = False
        self.broken: set[str] = set()  # the jobs whose latest run ended in an internal error
        self._waiting_for_store: set[str] = set()
        self._jobs: dict[str, _Job] = {}
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(MAX_THREADS, {"thread_name_prefix": "loopwatch-job"})
        super().__init__(
            timezone=UTC,  # a container may have no local time zone
            executors={"default": self._executor},
            job_defaults={"misfire_grace_time": None},  # by default, a run that is a second late is dropped
        )
        self.add_listener(self._after_run, EVENT_JOB_EXECUTED)

    def add(self, name: str, interval: float, function: Callable[[], object], min_wake_gap: float = 0.0) -> None:
        """Runs that `wake` asks for begin at least `min_wake_gap` seconds apart."""
        self._jobs[name] = _Job(function, interval, min_wake_gap)
        trigger = _IntervalFromNow(seconds=interval, timezone=UTC)
        self.add_job(self._run, trigger, [name], id=name, next_run_time=datetime.now(UTC))

    def wake(self, name: str, delay: float = 0.0) -> None:
        """Has the job run after `delay`, unless it is due sooner. If it is running now, it will run once more."""
        if job := self._jobs.get(name):
            with self._lock:
                wake_at = max(time.monotonic() + delay, job.no_wake_before)
                if wake_at < job.wake_at:
                    job.wake_at = wake_at
                    if wake_at < job.next_interval_at and self.running:
                        job.needs_rescheduling = True
                        self.wakeup()

    def stop(self) -> None:
        """Waits for the jobs that are running."""
        self.is_stopping = True
        if self.running:
            self.shutdown(wait=False)  # it would wait holding a lock that a job needs to wake another
            self._executor.shutdown(wait=True)

    def attempt(self, name: str, function: Callable[[], object]) -> object:
        """Calls `function`, and returns None if it fails. An outage of the store is logged when it begins and ends."""
        try:
            result = function()
        except StoreError as problem:
            if name not in self._waiting_for_store:
                logger.error("Can't %s, and will keep trying: %s", name, problem)
            self._waiting_for_store.add(name)
            return None
        except Exception:
            self.broken.add(name)
            report_internal_error(name)
            return None
        if name in self._waiting_for_store or name in self.broken:
            logger.warning("Able to %s again", name)
        self._waiting_for_store.discard(name)
        self.broken.discard(name)
        return result

    def _run(self, name: str) -> None:
        job, began = self._jobs[name], time.monotonic()
        with self._lock:
            if job.wake_at < math.inf:
                job.no_wake_before = began + job.min_wake_gap
            job.wake_at, job.next_interval_at = math.inf, began + job.interval
        self.attempt(name, job.function)

    def _after_run(self, event: JobExecutionEvent) -> None:
        """APScheduler skips a run that falls due while the job is running, so that run is asked for again."""
        job = self._jobs[event.job_id]
        if job.wake_at < job.next_interval_at or job.next_interval_at <= time.monotonic():
            job.needs_rescheduling = True
            self.wakeup()

    def _process_jobs(self) -> float:
        """APScheduler's hook for subclasses. Only its own thread reschedules, since a pass can overwrite a change."""
        now, steady = datetime.now(UTC), time.monotonic()
        for scheduled in self.get_jobs():
            job, wait = self._jobs[scheduled.id], (scheduled.next_run_time - now).total_seconds()
            # APScheduler goes by the wall clock, so a job that is more than its interval away means a step back.
            if job.needs_rescheduling or wait > job.interval:
                job.needs_rescheduling = False
                wait = max(0.0, min(job.wake_at, job.next_interval_at) - steady)
                with suppress(JobLookupError):  # shutting down
                    scheduled.modify(next_run_time=now + timedelta(seconds=wait))
        sleep: float | None = super()._process_jobs()
        return MAX_SLEEP if sleep is None else min(sleep, MAX_SLEEP)
