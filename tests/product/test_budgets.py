"""A real framework, the guard and a server, with the tenant only on a root span that is still open."""

import json

import pytest

from loopwatch_collector.model.orders import key_of
from tests.support.servers import Server, eventually, python

SETTINGS = """
prices: {dollar: {input: 1000, output: 0}}
rules: {cost_per_trace: false, llm_calls_per_trace: false}
custom_rules:
  - {name: tenants, spend_by: tenant.id, window: 1d, above: 100, limits: {acme: 2.5, globex: 2.5}, stop: true}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgets")
    (folder / "loopwatch.yaml").write_text(SETTINGS)
    with Server(folder) as running:
        yield running


@pytest.mark.parametrize(
    ("content", "tenant", "other", "shown"),
    [("true", "acme", "initech", "initech"), ("false", "globex", "hooli", f"#{key_of('tenant.id', 'hooli')[:10]}")],
)
def test_a_tenant_over_its_budget_is_stopped_in_mid_run_and_then_refused(server, content, tenant, other, shown):
    requests = f"{tenant}:80", f"{tenant}:2", f"{other}:2"
    variables = {"LOOPWATCH_ENDPOINT": server.url, "LOOPWATCH_CONTENT": content}
    printed = json.loads(python("-m", "tests.support.spending_agent", 0.3, *requests, **variables).stdout)
    (stopped, calls), refused, unharmed = printed["ends"]
    assert stopped.startswith("Stopped by Loopwatch") and "spending limit" in stopped and 3 <= calls < 80
    assert (refused, unharmed) == ([stopped, 0], ["Done.", 2])
    assert "loopwatch.inherited" not in printed["seen_by_others"]

    def used():
        return {use["subject"]: use["spend_usd"] for use in server.get("/api/budgets")["budgets"][0]["subjects"]}

    eventually(lambda: used().get(shown) == 2)
    assert used()[tenant] == calls
    newest = server.get("/api/traces")["traces"][0]["trace_id"]
    stored = server.http.get(f"/api/traces/{newest}/otlp").raise_for_status().text
    assert ("4111-secret" in stored, other in stored) == (content == "true",) * 2
