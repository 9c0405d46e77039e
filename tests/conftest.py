import gc
import os
import tempfile
import threading
from contextlib import ExitStack
from http.server import ThreadingHTTPServer

import httpx
import pytest
from hypothesis import HealthCheck, settings

from loopwatch.config.settings import Settings
from loopwatch.server.service import open_stores
from loopwatch_collector import internal_errors
from loopwatch_collector.store.clients import MIN_SERVER_VERSION
from tests.support import scripted_model
from tests.support.clickhouse_front import LTS_ENGINE, running_front
from tests.support.interpreters import SDKS
from tests.support.nginx import behind_nginx
from tests.support.programs import missing
from tests.support.receivers import Receiver
from tests.support.servers import ROOT
from tests.support.slack import Slack
from tests.support.story import new_id
from tests.support.timeline import Timeline, empty

pytest_plugins = ["pytester", "tests.support.statements"]
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
internal_errors.raise_errors = True

REAL_SERVER = os.environ.get("LOOPWATCH_TEST_CLICKHOUSE_URL")
for name in [name for name in os.environ if name.startswith(("LOOPWATCH_", "OTEL_")) and "_TEST_" not in name]:
    del os.environ[name]
STATE = tempfile.TemporaryDirectory()  # for the secret that seals hashes
os.environ["XDG_STATE_HOME"] = STATE.name
os.environ.update(no_proxy="127.0.0.1,localhost", LANGSMITH_TRACING="false", OPENAI_AGENTS_DISABLE_TRACING="1")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    mark_slow_tests(items)
    if LTS_ENGINE:  # a test that can't reach a store would only repeat its run in `make test`
        items[:] = [item for item in items if {"request", "clickhouse_url"} & {*item.fixturenames}]
    # Files that start processes go first, and then those that use a store, so that the workers finish together.
    with_store = {item.path for item in items if "stores" in item.fixturenames}
    items.sort(key=lambda item: (item.path.parent.name != "product", item.path not in with_store))


def mark_slow_tests(items):
    """Marks the tests that are slow because of their fixtures. `make test-all` runs them, and `make test` doesn't.

    They need a browser or an environment with LiteLLM or another OpenTelemetry SDK, or they are a later case of a
    test that starts a whole server, which takes about half a second each time.
    """
    seen = set()
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needs_venv = {"interpreters", "litellm_python"} & {*item.fixturenames} or parameters.get("agent") in SDKS
        is_later_case = "start" in item.fixturenames and item.function in seen
        seen.add(item.function)
        if "browser" in item.fixturenames or needs_venv or is_later_case:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection takes a second to scan the frameworks that were imported


def unsynced(stores):
    """Turns fsync off, which only a power cut could reveal. Servers in their own processes still sync."""
    tables = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    never = "fsync_after_insert = 0, fsync_part_directory = 0, min_rows_to_fsync_after_merge = 0"
    for table in stores.database.rows(tables):
        stores.database.command(f"ALTER TABLE {table['name']} MODIFY SETTING {never}")
    return stores


@pytest.fixture(scope="session")
def embedded_stores(tmp_path_factory):
    """chDB opens one folder in a process, so the tests share it and empty it in between."""
    with ExitStack() as closing:
        yield unsynced(open_stores(Settings(data=tmp_path_factory.mktemp("data"), min_free_mb=16), closing))


@pytest.fixture(scope="session")
def clickhouse_url(tmp_path_factory):
    """A real server if LOOPWATCH_TEST_CLICKHOUSE_URL names one, and otherwise an HTTP front over chDB."""
    if REAL_SERVER:
        yield REAL_SERVER
    else:
        with running_front(tmp_path_factory.mktemp("front")) as url:
            yield url


@pytest.fixture(scope="session")
def server_stores(clickhouse_url, tmp_path_factory):
    with ExitStack() as closing:
        if LTS_ENGINE:
            clickhouse_url = closing.enter_context(behind_nginx(clickhouse_url, tmp_path_factory.mktemp("nginx")))
        stores = open_stores(Settings(clickhouse_url=clickhouse_url), closing)
        assert not LTS_ENGINE or stores.database.value("SELECT version()").startswith(f"{MIN_SERVER_VERSION}.")
        yield stores if REAL_SERVER else unsynced(stores)


@pytest.fixture
def stores(request):
    """Empty stores. Modules that also test against a ClickHouse server override this."""
    return empty(request.getfixturevalue("server_stores" if LTS_ENGINE else "embedded_stores"))


@pytest.fixture
def start(stores):
    """Starts a whole server in this process, with these settings, on a clock that the test moves."""
    with ExitStack() as closing:
        yield lambda **settings: closing.enter_context(Timeline(stores, settings))


@pytest.fixture
def slack():
    with Slack() as stand_in:
        yield stand_in
    assert stand_in.limited == []


@pytest.fixture
def start_with_app(start, slack):
    """Starts a server whose only channel is a Slack app. The stand-in goes by that server's clock."""

    def started(channel=None, **settings):
        settings |= {"slack_webhook_url": None, "webhook_url": None}
        settings["channels"] = {"ops": slack.settings(**channel or {})}
        server = start(**settings)
        server.crash, slack.clock = lambda: server.restart(**settings) or server, lambda: server.now
        return server

    return started


@pytest.fixture
def receiver():
    with Receiver() as local:
        yield local


@pytest.fixture(scope="session")
def litellm_python():
    """The Python of an environment that holds `litellm[proxy]` and this project."""
    if not (ROOT / ".venv-litellm/installed").exists():
        missing("LiteLLM is not installed: run `make .venv-litellm/installed`")
    return ROOT / ".venv-litellm/bin/python"


@pytest.fixture(scope="session")
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), scripted_model.Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield ScriptedModel(f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


class ScriptedModel:
    def __init__(self, address):
        self.address = address

    def url(self, scenario):
        return f"{self.address}/{new_id()}/{scenario}/v1"

    def calls_served(self, url):
        return len(httpx.get(f"{self.address}/ledger/{url.split('/')[3]}").json())
