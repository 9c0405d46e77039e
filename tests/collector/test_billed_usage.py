"""From a span's counts to dollars: the figure is right, or there is none."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwatch_collector.extract.replies import read_usage
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.price import Price
from loopwatch_collector.runs.prices import PriceList
from tests.support.assembling import PRICES, run_of
from tests.support.one_span import span_of
from tests.support.recordings import load
from tests.support.story import NOON, report

SONNET = "claude-sonnet-4-5"
ONE_HOUR = {"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}


def genai(model, provider="", scope="", other=(), **counts):
    """A double underscore in a count's name stands for a dot."""
    usage = {f"gen_ai.usage.{name.replace('__', '.')}_tokens": value for name, value in counts.items()}
    return span_of({"gen_ai.request.model": model, "gen_ai.system": provider, **usage, **dict(other)}, scope=scope)


def raw(model, other=(), **reply):
    attributes = {"openinference.span.kind": "LLM", "llm.model_name": model, **dict(other)}
    return span_of(attributes | {"output.value": {"id": "1", "model": model, **reply}})


def chat(model, usage, other=(), **reply):
    return raw(model, other, choices=[{"message": {"role": "assistant", "content": "Hi"}}], usage=usage, **reply)


def vercel(model, metadata, **counts):
    attributes = {"ai.operationId": "ai.generateText.doGenerate", "ai.model.id": model}
    usage = {f"ai.usage.{name}Tokens": value for name, value in counts.items()}
    return span_of(attributes | usage | {"ai.response.providerMetadata": metadata})


def at_tier(tier, model="gpt-5", provider="openai"):
    return genai(model, provider, input=100_000, other={"openai.response.service_tier": tier})


ASKS_FOR_PRIORITY = {"llm.invocation_parameters": {"service_tier": "priority"}, "llm.token_count.prompt": 100_000}
AUDIO = {"audio_tokens": 10_000}
PRICED = {
    "thinking only in the total": (genai("gemini-2.5-flash", "Google", input=1000, output=100, total=6100), 0.01305),
    "thinking that the total confirms": (
        genai("gemini-2.5-flash", input=1000, output=100, reasoning=50, total=1150),
        0.000675,
    ),
    "reasoning inside the output": (genai("gpt-5", input=1000, output=100, reasoning=50, total=1100), 0.00225),
    "Gemini's own thinking": (
        raw(
            "gemini-2.5-flash",
            usageMetadata={"promptTokenCount": 1000, "candidatesTokenCount": 100, "thoughtsTokenCount": 50},
        ),
        0.000675,
    ),
    "Traceloop's Bedrock cache": (
        genai(
            SONNET,
            "aws.bedrock",
            "opentelemetry.instrumentation.bedrock",
            input=6000,
            cache_read__input=5000,
            total=6000,
        ),
        0.0195,
    ),
    "cache only in the total": (genai(SONNET, input=6000, cache_read__input=5000, total=11_000), 0.0195),
    "cache inside the input": (genai(SONNET, input=6000, cache_read__input=5000, total=6000), 0.0045),
    "Bedrock's own cache": (raw(SONNET, usage={"inputTokens": 6000, "cacheReadInputTokens": 5000}), 0.0195),
    "one-hour cache": (raw(SONNET, usage={"input_tokens": 0, **ONE_HOUR}), 0.60),
    "one-hour cache beside flat counts": (
        raw(
            SONNET,
            {"llm.token_count.prompt": 100_000, "llm.token_count.prompt_details.cache_read": 0},
            usage=ONE_HOUR,
        ),
        0.60,
    ),
    "one-hour cache in attributes": (genai(SONNET, input=100_000, cache_creation__1h_input=100_000), 0.60),
    "one-hour cache in Vercel's metadata": (vercel(SONNET, {"anthropic": {"usage": ONE_HOUR}}, input=100_000), 0.60),
    "priority": (at_tier("priority"), 0.25),
    "flex": (at_tier("flex"), 0.0625),
    "default tier": (at_tier("default"), 0.125),
    "flex in the reply": (chat("gpt-5", {"prompt_tokens": 100_000}, service_tier="flex"), 0.0625),
    "flex in Vercel's metadata": (vercel("gpt-5", {"openai": {"serviceTier": "flex"}}, input=100_000), 0.0625),
    "priority asked for": (raw("gpt-5", ASKS_FOR_PRIORITY), 0.25),
    "priority refused": (chat("gpt-5", {"prompt_tokens": 100_000}, ASKS_FOR_PRIORITY, service_tier="default"), 0.125),
    "batch": (raw(SONNET, usage={"input_tokens": 100_000, "service_tier": "batch"}), 0.15),
    "audio": (genai("gpt-audio", input=10_000, output=10_000, audio__input=10_000, audio__output=10_000), 0.96),
    "audio in the reply": (
        chat(
            "gpt-audio",
            {"prompt_tokens": 10_000, "completion_tokens": 10_000}
            | {"prompt_tokens_details": AUDIO, "completion_tokens_details": AUDIO},
        ),
        0.96,
    ),
    "image": (genai("gemini-2.5-flash-image", input=1000, output=1290, image__output=1290), 0.039),
    "image in the reply": (
        raw(
            "gemini-2.5-flash-image",
            usage_metadata={"prompt_token_count": 1000, "candidates_token_count": 1290}
            | {"candidates_tokens_details": [{"modality": "IMAGE", "token_count": 1290}]},
        ),
        0.039,
    ),
    "Anthropic's searches": (
        raw(SONNET, usage={"input_tokens": 1000, "server_tool_use": {"web_search_requests": 2}}),
        0.023,
    ),
    "OpenAI's searches": (
        raw(
            "gpt-5",
            usage={"input_tokens": 1000},
            output=[{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")],
        ),
        0.01125,
    ),
    "a free model": (genai("deepseek/deepseek-r1:free", "openai", input=1000, output=50), 0),
    "LiteLLM's cache": (genai("gpt-5", input=1000, other={"litellm.cache_hit": True}), 0),
}
UNPRICED = {
    "a tier with no price": at_tier("scale"),
    "a tier that only the maker lists": at_tier("priority", provider="azure"),
    "a region with a surcharge": raw(SONNET, usage={"input_tokens": 1000, "inference_geo": "us"}),
    "an audio model with totals only": genai("gpt-audio", input=10_000, output=10_000),
    "an image model with totals only": genai("gemini-2.5-flash-image", input=10, output=1290),
    "a total that nothing explains": genai("gpt-5", input=1000, output=100, total=6100),
    "more audio than input": genai("gpt-audio", input=10, audio__input=1000),
    "a one-hour cache with no price": genai("gpt-5", input=1000, cache_creation__1h_input=1000),
    "a model on Ollama's port": genai("deepseek-r1", "openai", input=1000, other={"server.port": 11434}),
}


@pytest.mark.parametrize("case", PRICED)
def test_the_cost_of_a_span(case):
    span, dollars = PRICED[case]
    assert run_of([span]).turns[0].cost == pytest.approx(dollars)


@pytest.mark.parametrize("case", UNPRICED)
def test_what_cannot_be_priced_right_is_unpriced(case):
    assert run_of([UNPRICED[case]]).traces[0].counts.unpriced_calls == 1


@pytest.mark.parametrize(
    ("name", "dollars", "unpriced"),
    [
        ("thinking-beside-output", 0.0083, 0),
        ("reasoning-inside-output", 0.045, 0),
        ("cache-beside-input", 0.011257, 0),
        ("bedrock-profile-arns", 0.004125, 1),
    ],
)
def test_the_cost_of_a_field_case(name, dollars, unpriced):
    counts = run_of(load(f"field/{name}")).traces[0].counts
    assert (counts.cost_usd, counts.unpriced_calls) == (pytest.approx(dollars), unpriced)


def test_a_host_that_speaks_openais_api_has_its_own_price():
    def cost(*names, **other):
        return run_of([genai("openai/gpt-oss-120b", *names, input=1000, **other)]).turns[0].cost

    assert cost("openai", other={"server.address": "api.groq.com"}) == cost("groq") != cost("openai")


def test_stored_facts_with_totals_only_keep_their_price():
    assert PRICES.cost("gpt-audio", "openai", Usage(10_000, 10_000), NOON * 10**9) == pytest.approx(0.125)


def test_a_price_from_the_settings_holds_for_every_tier_and_kind_of_token():
    prices = PriceList({"voice": Price(1, 2, cache_write_1h=4, input_audio=10, output_audio=20)})
    usage = Usage(3000, 2000, 0, 1000, 1000, input_audio=1000, output_audio=1000, tier="scale", unclassified=True)
    assert prices.cost("voice", "", usage, 0) == pytest.approx((1 + 4 + 10 + 2 + 20) / 1000)


@given(*[st.integers(1, 100_000)] * 4)
def test_every_provider_spells_the_same_usage(fresh, cached, answer, thinking):
    given, output = fresh + cached, answer + thinking
    reports = [
        {"prompt_tokens": given, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}}
        | {"completion_tokens_details": {"reasoning_tokens": thinking}, "total_tokens": given + output},
        {"input_tokens": fresh, "output_tokens": output, "cache_read_input_tokens": cached},
        {"inputTokens": fresh, "outputTokens": output, "cacheReadInputTokens": cached, "totalTokens": given + output},
        {"promptTokenCount": given, "candidatesTokenCount": answer, "thoughtsTokenCount": thinking}
        | {"cachedContentTokenCount": cached, "totalTokenCount": given + output},
    ]
    with_reasoning, without = Usage(given, output, cached, reasoning=thinking), Usage(given, output, cached)
    assert list(map(read_usage, reports)) == [with_reasoning, without, without, with_reasoning]


@pytest.mark.parametrize(
    ("attributes", "alerts"),
    [
        ({"gen_ai.operation.name": "embeddings"}, []),
        ({"gen_ai.operation.name": "aembedding"}, []),
        ({"openinference.span.kind": "EMBEDDING"}, []),
        ({"ai.operationId": "ai.embed.doEmbed"}, []),
        ({"gen_ai.operation.name": "chat"}, ["llm_calls_per_trace"]),
    ],
)
def test_embedding_calls_cost_but_are_not_many_model_calls(attributes, alerts):
    names = dict.fromkeys(("gen_ai.request.model", "embedding.model_name", "ai.model.id"), "voyage-3")
    tokens = dict.fromkeys(("gen_ai.usage.input_tokens", "llm.token_count.prompt", "ai.usage.tokens"), 1000)
    spans = [span_of(attributes | names | tokens, number) for number in range(1, 101)]
    assert [alert.rule for alert in report(spans).alerts] == alerts
    assert run_of(spans).traces[0].cost == pytest.approx(0.006)
