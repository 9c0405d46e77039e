from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given
from hypothesis import strategies as st
from openinference.semconv.trace import OpenInferenceLLMProviderValues, OpenInferenceLLMSystemValues
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GenAiProviderNameValues, GenAiSystemValues

from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.price import Price
from loopwatch_collector.runs.prices import PriceList
from tests.support.story import NOON

PRICES = PriceList()


def cost(model, provider="", usage=None, prices=PRICES):
    return prices.cost(model, provider, usage or Usage(1000, 50), NOON * 10**9)


@pytest.mark.parametrize(
    ("model", "provider", "plain"),
    [
        ("gpt-4o-mini-2024-07-18", "autogen", "gpt-4o-mini"),
        ("openai/gpt-4o", "", "gpt-4o"),
        ("azure/gpt-4o", "openai", "gpt-4o"),
        ("gpt-4o", "azure.ai.openai", "gpt-4o"),
        ("openrouter/anthropic/claude-sonnet-4", "", "claude-sonnet-4"),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", "", "claude-sonnet-4"),
        ("bedrock/anthropic.claude-sonnet-4-20250514-v1:0", "openai", "claude-sonnet-4"),
        (
            "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-20250514-v1:0",
            "aws.bedrock",
            "claude-sonnet-4",
        ),
        ("claude-sonnet-4@20250514", "gcp.vertex_ai", "claude-sonnet-4"),
        ("models/gemini-2.5-flash", "openai", "gemini-2.5-flash"),
        ("publishers/google/models/gemini-2.5-flash", "vertex_ai", "gemini-2.5-flash"),
    ],
)
def test_a_cloud_or_gateway_name_has_the_models_price(model, provider, plain):
    assert cost(model, provider) == pytest.approx(cost(plain))


# With each name that the GenAI conventions, OpenInference, LiteLLM or the Vercel AI SDK has for it.
SELLERS = {
    "anthropic": "anthropic anthropic.messages",
    "aws": "aws aws.bedrock amazon bedrock bedrock_converse amazon-bedrock",
    "azure": "azure azure.ai.inference azure.ai.openai az.ai.inference az.ai.openai azure_ai azure.chat",
    "cerebras": "cerebras",
    "cohere": "cohere cohere_chat",
    "deepseek": "deepseek deepseek.chat",
    "doubleword": "doubleword",
    "fireworks": "fireworks fireworks_ai",
    "google": "google gcp.gen_ai gcp.vertex_ai gcp.gemini vertex_ai vertexai gemini",
    "groq": "groq groq.chat",
    "meta": "meta",
    "minimax": "minimax",
    "mistral": "mistral_ai mistralai",
    "moonshotai": "moonshot",
    "openai": "openai openai.responses",
    "perplexity": "perplexity",
    "together": "together together_ai togetherai.chat",
    "typesafe": "typesafe",
    "x-ai": "x_ai xai xai.chat",
    "zai": "zai",
}


@pytest.mark.parametrize(("seller", "name"), [(seller, name) for seller in SELLERS for name in SELLERS[seller].split()])
def test_each_name_of_a_provider_reaches_its_own_price_list(seller, name):
    [listed] = [provider for provider in providers if provider.id == seller]
    spelled = ((model, prefix + model.id) for model in listed.models for prefix in ("", "accounts/fireworks/models/"))
    models = [spelling for model, spelling in spelled if model.is_match(spelling)][:15]
    prices = [cost(model, seller) for model in models]
    assert any(prices) and [cost(model, name) for model in models] == prices


def test_the_conventions_name_no_provider_that_is_left_out():
    kinds = GenAiProviderNameValues, GenAiSystemValues, OpenInferenceLLMProviderValues, OpenInferenceLLMSystemValues
    without_a_list = {"ai21", "ibm", "ibm.watsonx.ai", "ollama", "oracle"}
    assert {each.value for kind in kinds for each in kind} - set(" ".join(SELLERS.values()).split()) == without_a_list


def test_a_gateways_prefix_is_read_as_a_provider():
    assert cost("azure_ai/phi-4") == cost("phi-4", "azure") > 0


@given(
    st.sampled_from(["gpt-4o", "gpt-5", "claude-sonnet-4-5", "gemini-2.5-pro", "gpt-4", "deepseek-chat"]),
    *[st.integers(0, 150_000)] * 4,
)
def test_the_cost_is_what_genai_prices_says(model, fresh, read, written, output):
    total = fresh + read + written
    usage = genai_prices.Usage(
        input_tokens=total, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    theirs = genai_prices.calc_price(usage, model, genai_request_timestamp=datetime.fromtimestamp(NOON, UTC))
    assert cost(model, "", Usage(total, output, read, written)) == pytest.approx(float(theirs.total_price))


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("acme-7b", "openai"),
        ("", ""),
        ("ollama_chat/deepseek-r1", ""),
        ("deepseek-r1", "ollama.chat"),
        ("whisper-1", "openai"),
        ("deepseek-r1:7b", "openai"),
    ],
)
def test_a_model_with_no_list_price_is_unpriced_and_not_free(model, provider):
    assert cost(model, provider) is None


def test_a_fee_for_each_call_is_included():
    theirs = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=50), "sonar", provider_id="perplexity"
    )
    assert cost("perplexity/sonar") == pytest.approx(float(theirs.total_price))


def test_the_settings_override_a_price_under_any_spelling():
    prices = PriceList({"GPT-4o": Price(1, 2, cache_read=0.5)})
    assert cost("openai/gpt-4o-2024-08-06", "", Usage(1000, 500, 400), prices) == pytest.approx(0.0018)
