"""`tests/data/agents` holds what each released `instrument()` sent for three AutoGen runs, one of them healthy."""

import json

import pytest

from tests.support.recordings import DATA


@pytest.mark.parametrize("sent", sorted((DATA / "agents").glob("*.json")), ids=lambda path: path.stem)
def test_a_released_agent_still_gets_its_alerts(start, sent):
    server = start()
    server.http.post("/v1/traces", json=json.loads(sent.read_text())).raise_for_status()
    found = sorted((alert["rule"], alert["cause"], alert["count"]) for alert in server.wait(1).hook.alerts)
    assert found == [("duplicate_id", "model_repeated_id", 2), ("tool_loop", "no_progress", 5)]
    assert all(trace["cost_usd"] for trace in server.get("/api/traces")["traces"])
