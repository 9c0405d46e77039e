"""`max_usd` counts a call as the server prices it."""

import asyncio

import pytest

from loopwatch import Guard
from tests.support import agents, scripted_model

STANDARD_CALL = 0.00018  # dollars


@pytest.mark.parametrize("framework", ["autogen", "langgraph", "pydantic_ai"])
@pytest.mark.parametrize(("tier", "calls"), [("priority", 2), ("unheard_of", 3)])
def test_a_dearer_tier_uses_a_budget_sooner_and_an_unlisted_one_counts_as_standard(
    model, monkeypatch, framework, tier, calls
):
    envelope = scripted_model.chat_envelope
    monkeypatch.setattr(scripted_model, "chat_envelope", lambda *parts: envelope(*parts) | {"service_tier": tier})
    url = model.url("healthy")
    answer = asyncio.run(getattr(agents, framework)(url, agents.Shop(), Guard(max_usd=2.5 * STANDARD_CALL)))
    assert "its budget is" in answer
    assert model.calls_served(url) == calls
