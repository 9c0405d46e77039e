"""Which spans `identify()` names, and which it must leave alone."""

import asyncio
import enum
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import context
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from loopwatch import identify
from loopwatch.sdk.identifying import CONVERSATION, USER, IdentityProcessor

provider = TracerProvider(shutdown_on_exit=False, span_limits=SpanLimits(max_span_attributes=8))
provider.add_span_processor(IdentityProcessor())
tracer = provider.get_tracer("app")


@pytest.fixture(autouse=True)
def own_context():
    token = context.attach(context.Context())
    yield
    context.detach(token)


def names():
    """What a span that starts here has from its start."""
    return dict(tracer.start_span("call").attributes)


def test_blocks_nest_and_end_even_on_an_error():
    with identify(user="ana", tenant="acme"):
        with pytest.raises(KeyError), identify(conversation="c1", tenant="globex"):
            assert names() == {USER: "ana", CONVERSATION: "c1", "tenant": "globex"}
            raise KeyError
        assert names() == {USER: "ana", "tenant": "acme"}
    assert names() == {}


def test_a_plain_call_replaces_the_one_before_and_keeps_the_blocks_around_it():
    with identify(tenant="acme"):
        identify(user="ana", conversation="c1")
        identify(user="bo")
        assert names() == {USER: "bo", "tenant": "acme"}
        identify()
        assert names() == {"tenant": "acme"}
    assert names() == {}


def test_a_plain_call_ends_with_the_span_around_it_and_leaves_that_span_alone():
    with tracer.start_as_current_span("batch") as batch:
        identify(user="ana")
        assert names() == {USER: "ana"}
    assert names() == dict(batch.attributes) == {}


@pytest.mark.parametrize("fails", [False, True])
def test_a_pooled_threads_next_job_is_nobodys(fails):
    def request():
        identify(user="ana")
        identify(user="bo")
        seen.append(names())
        if fails:
            raise KeyError

    seen = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(request)
        seen.append(pool.submit(names).result())
    assert seen == [{USER: "bo"}, {}]


def test_tasks_keep_their_own_and_hand_it_to_what_they_start():
    async def later():
        return names()

    async def request(user):
        if user:
            identify(user=user)
        await asyncio.sleep(0)
        return [each.get(USER) for each in (await asyncio.create_task(later()), await asyncio.to_thread(names))]

    async def serve():
        with tracer.start_as_current_span("batch"):
            return await asyncio.gather(*map(request, ["ana", None, "bo"])), names()

    assert asyncio.run(serve()) == ([["ana", "ana"], [None, None], ["bo", "bo"]], {})


def test_the_names_outlast_a_frameworks_own_id_and_the_attribute_limit():
    with identify(user="ana", conversation="c1", tenant="acme"):
        span = tracer.start_span("call")
    span.set_attributes({f"message.{n}": n for n in range(20)} | {CONVERSATION: "drawn", "tenant": "own"})
    span.end()
    assert [span.attributes[key] for key in (USER, CONVERSATION, "tenant")] == ["ana", "c1", "own"]


def test_any_value_is_taken_or_left_out_without_an_error(caplog):
    class Broken:
        def __str__(self):
            raise RuntimeError

    plan, chat = enum.Enum("Plan", {"PRO": "pro"}), uuid.uuid4()
    with identify(42, chat, plan=plan.PRO, trial=True, broken=Broken(), none=None, empty="", long="x" * 999):
        assert names() == {USER: "42", CONVERSATION: str(chat), "plan": "pro", "trial": True, "long": "x" * 256}
    assert "broken" in caplog.text
