"""A real framework, the guard and a server, with the tenant only on a root span that is still open."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.orders import key_of
from tests.support.servers import Server, eventually, python

SETTINGS = """
prices: {dollar: {input: 1000, output: 0}}
rules: {cost_per_trace: false, llm_calls_per_trace: false}
custom_rules:
  - {name: tenants, spend_by: tenant.id, window: 1d, above: 100, limits: {acme: 2.5, globex: 2.5}, stop: true}
"""
TOKEN = "ingest-0123456789abcdef"
HOOLI = f"#{Seal(TOKEN).subject_key(key_of('tenant.id', 'hooli'))[:10]}"
CASES = [("true", "acme", "initech", "initech"), ("false", "globex", "hooli", HOOLI)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    (folder / "loopwatch.yaml").write_text(SETTINGS)
    with Server(folder, LOOPWATCH_INGEST_TOKEN=TOKEN, LOOPWATCH_ADMIN_TOKEN="admin-0123456789abcdef") as running:
        yield running


@pytest.fixture(scope="module")
def printed_by(server):
    """The agents run side by side, since they mostly wait."""

    def run(case):
        content, tenant, other, _ = case
        requests = f"{tenant}:200", f"{tenant}:2", f"{other}:2"
        variables = {"LOOPWATCH_ENDPOINT": server.url, "LOOPWATCH_CONTENT": content, "LOOPWATCH_INGEST_TOKEN": TOKEN}
        return tenant, json.loads(python("-m", "tests.support.spending_agent", 0.15, *requests, **variables).stdout)

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(run, CASES))


@pytest.mark.slow
@pytest.mark.parametrize(("content", "tenant", "other", "shown"), CASES)
def test_a_tenant_over_its_budget_is_stopped_in_mid_run_and_then_refused(
    server, printed_by, content, tenant, other, shown
):
    printed = printed_by[tenant]
    (stopped, calls), refused, unharmed = printed["ends"]
    assert stopped.startswith("Stopped by Loopwatch") and "spending limit" in stopped and 3 <= calls < 200
    assert (refused, unharmed) == ([stopped, 0], ["Done.", 2])
    assert "loopwatch.inherited" not in printed["seen_by_others"]

    def used():
        return {use["subject"]: use["spend_usd"] for use in server.get("/api/budgets")["budgets"][0]["subjects"]}

    eventually(lambda: used().get(shown) == 2)
    assert used()[tenant] == calls
    paths = (f"/api/traces/{trace['trace_id']}/otlp" for trace in server.get("/api/traces")["traces"])
    stored = "".join(server.http.get(path).raise_for_status().text for path in paths)
    assert (f"4111-{other}" in stored, other in stored) == (content == "true",) * 2
