"""A whole server in the test's process. Nothing happens until the test moves the clock."""

from fastapi.testclient import TestClient

from loopwatch.config.settings import Settings
from loopwatch.server.service import Service
from loopwatch_alerts.model.clock import Clock
from loopwatch_collector.otlp.to_json import write_document
from tests.support.receivers import Receiver
from tests.support.story import NOON, spans_of

BASE_URL = "http://localhost:4318"


def empty(stores):
    for table in stores.upkeep.sizes():
        if table["table"] != "schema_versions" and table["rows"]:
            stores.database.command(f"TRUNCATE TABLE {table['table']}")
    return stores


class Timeline:
    """A server whose clock the test moves, with local stand-ins for Slack and a webhook."""

    def __init__(self, stores, settings):
        self.stores, self.now = stores, float(NOON + 600)
        self.slack, self.hook = Receiver(), Receiver()
        self.service = None
        self._stepped = 0.0
        self.restart(**settings)

    def restart(self, **settings):
        """As after a crash: nothing is flushed."""
        self._close()
        given = {"slack_webhook_url": self.slack.url, "webhook_url": self.hook.url} | settings
        clock = Clock(lambda: self.now, lambda: self.now - self._stepped)
        self.service = Service(Settings.model_validate(given), self.stores, BASE_URL, clock)
        self.alerting = self.service.alerting
        self.http = TestClient(self.service.app(), BASE_URL, follow_redirects=False)

    def step(self, seconds):
        """Sets the clock, while no time passes."""
        self.now += seconds
        self._stepped += seconds
        return self

    def post(self, *stories):
        document = write_document(spans_of(*stories))
        assert self.http.post("/v1/traces", json=document).json() == {}
        if "resourceLogs" in document:
            assert self.http.post("/v1/logs", json=document).json() == {}

    def send(self, *stories):
        self.post(*stories)
        return self.wait(1)

    def judge(self, seconds=1):
        self.now += seconds
        while self.alerting.runs.tick():
            pass
        self.alerting.runs.review()

    def wait(self, seconds, every=None):
        for _ in range(int(seconds / every) if every else 1):
            self.judge(every or seconds)
            self.alerting.runs.learner.tick()
            self.alerting.run_periodic_rules()
            self.alerting.board.refresh()
            self.alerting.runs.end_idle_alerts()
            for sender in self.alerting.senders.values():
                sender.run()
        return self

    def get(self, path, **query):
        return self.http.get(path, params=query or None).raise_for_status().json()

    def page(self, path):
        return self.http.get(path).raise_for_status().text

    @property
    def alerts(self):
        return self.get("/api/alerts", limit=10_000)["alerts"]

    @property
    def titles(self):
        """Of the messages that Slack took."""
        return [message["blocks"][0]["text"]["text"] for message in self.slack.messages]

    def _close(self):
        if self.service:
            self.service.close()

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._close()
        self.slack.__exit__()
        self.hook.__exit__()
