"""A `once` write runs again only if the first is known not to have happened."""

import asyncio
import socket
import sys
import threading
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import agents as oa
import httpx
import openai
import pydantic_ai as pa
import pytest
import requests
import tenacity
import yaml
from agents.mcp import MCPServerStdio
from autogen_core import CancellationToken
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.tools import StructuredTool, ToolException
from mcp.types import CallToolResult, TextContent, Tool
from pydantic import BaseModel
from urllib3.util import Retry

from loopwatch import Guard, SQLiteLedger
from loopwatch.langgraph import GraphGuard
from tests.support.guarded_agents import EVERYWHERE, FRAMEWORKS, in_langchain, in_openai_agents, in_pydantic_ai
from tests.support.scenes import Orders, guarded, langchain_agent, parts, play, sdk_agent, task
from tests.support.scripts import AutoGenModel, Script
from tests.support.servers import free_port, python

ONCE, REFUND = {"refund": ["order_id"]}, ("refund", {"order_id": 17})
SOON = 0.05  # seconds


class Payments(BaseHTTPRequestHandler):
    """The path says how it answers."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        if "/then/" in self.path:  # the first request gets no answer, and each later one gets the status
            is_first = self.path not in self.server.asked
            self.server.asked.add(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.path = "/drop" if is_first else self.path[-4:]
        if self.path == "/connect/slow":
            self.rfile.read()  # until the client gives up
        elif self.path != "/drop":
            self.send_response(int(self.path[1:]))
            self.send_header("Location", "/receipt")
            self.end_headers()
            self.wfile.write(b"<html>")

    def log_message(self, *details):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Payments) as server:
        server.asked = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Receipt(BaseModel):
    number: int


class CardDeclined(Exception):
    pass


def nowhere():
    return f"http://127.0.0.1:{free_port()}"


def fail(error):
    raise error


def post(url, **options):
    return httpx.post(url, verify=False, **options)


async def httpx_timeout(url):
    async with httpx.AsyncClient(timeout=httpx.Timeout(5, read=SOON), verify=False) as client:
        await client.post(f"{url}/connect/slow")


async def hidden_timeout(url):
    try:
        await httpx_timeout(url)
    except httpx.HTTPError:
        raise ValueError("The card was declined") from None


async def timeout_and_then_no_connection(url):
    try:
        await httpx_timeout(url)
    except httpx.HTTPError:
        post(nowhere())


async def timeout_in_a_group(url):
    async with asyncio.TaskGroup() as group:
        group.create_task(httpx_timeout(url))


def wrapped(work):
    def run(url):
        try:
            work(url)
        except Exception as error:
            raise RuntimeError("The refund failed") from error

    return run


MAY_HAVE_HAPPENED = {
    "httpx times out": httpx_timeout,
    "requests times out": lambda url: requests.post(f"{url}/connect/slow", timeout=(5, SOON)),
    "asyncio times out": lambda url: asyncio.wait_for(asyncio.sleep(9), SOON),
    "a timeout under a decline": hidden_timeout,
    "a retry that can't connect": timeout_and_then_no_connection,
    "a timeout in a task group": timeout_in_a_group,
    "httpx loses the connection": lambda url: post(f"{url}/drop"),
    "requests loses the connection": lambda url: requests.post(f"{url}/drop"),
    "HTTP 500": lambda url: post(f"{url}/500").raise_for_status(),
    "a reply that is no JSON": lambda url: post(f"{url}/200").json(),
    "a reply that is no number": lambda url: int(post(f"{url}/200").text),
    "a reply that doesn't validate": lambda url: Receipt.model_validate({}),
    "a crash": wrapped(lambda url: {}["declined"]),
    "an error with no reason": lambda url: fail(RuntimeError("boom")),
    "a returned error with no reason": lambda url: f"Error: {httpx.ReadTimeout('')}",
    "a returned timeout": lambda url: {"error": "The request timed out"},
    "an MCP server's crash": lambda url: "Error executing tool refund: 'id'",
}
DID_NOT_HAPPEN = {
    "httpx can't connect": lambda url: post(nowhere()),
    "requests can't connect": wrapped(lambda url: requests.post(nowhere())),
    "urllib can't connect": lambda url: urllib.request.urlopen(nowhere(), b""),
    "HTTP 402 in httpx": wrapped(lambda url: post(f"{url}/402").raise_for_status()),
    "HTTP 429 in requests": lambda url: requests.post(f"{url}/429").raise_for_status(),
    "HTTP 503 in urllib": lambda url: urllib.request.urlopen(f"{url}/503", b""),
    "a ValueError": lambda url: fail(ValueError("The order is too old")),
    "a decline by its class": lambda url: fail(CardDeclined()),
    "a returned error": lambda url: {"error": "The order is too old"},
}


def next_run(guard):
    answer = guard.fresh().call(*REFUND, lambda: "ran")
    return answer if answer == "ran" else answer["loopwatch_guard"]


def refunding(work):
    async def refund(order_id: int, amount: int = 1):
        """Refund an order."""
        refund.times += 1
        result = await asyncio.to_thread(work)
        return await result if asyncio.iscoroutine(result) else result

    refund.times = 0
    return refund


async def ending_anyhow(run):
    """Some frameworks end the run on a tool's exception."""
    with suppress(Exception):
        return await run


@pytest.mark.parametrize("agent", EVERYWHERE)
@pytest.mark.parametrize("failure", MAY_HAVE_HAPPENED.values(), ids=MAY_HAVE_HAPPENED)
def test_a_write_that_may_have_happened_never_runs_again(agent, failure, url):
    guard, refund = Guard(once=ONCE), refunding(lambda: failure(url))
    play(ending_anyhow(agent(guard, Script([REFUND], [REFUND]), [refund])))
    assert (refund.times, next_run(guard)) == (1, "outcome_unknown")


@pytest.mark.parametrize("agent", EVERYWHERE)
@pytest.mark.parametrize("failure", DID_NOT_HAPPEN.values(), ids=DID_NOT_HAPPEN)
def test_a_write_that_did_not_happen_may_run_again(agent, failure, url):
    guard, refund = Guard(once=ONCE), refunding(lambda: failure(url))
    play(ending_anyhow(agent(guard, Script([REFUND]), [refund])))
    assert (refund.times, next_run(guard)) == (1, "ran")


def by_tenacity(urls, **options):
    tenacity.Retrying(stop=tenacity.stop_after_attempt(2), **options)(lambda: post(next(urls)).raise_for_status())


def by_urllib3(url):
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=Retry(1, allowed_methods=None)))
        session.post(url).raise_for_status()


def by_openai(url, path):
    openai.OpenAI(base_url=url, api_key="none", max_retries=1).post(path, cast_to=object)


def by_a_loop(*urls):
    for attempt, url in enumerate(urls):
        try:
            post(url).raise_for_status()
        except httpx.TransportError:
            if attempt == len(urls) - 1:
                raise


def returning_its_error(work):
    def run(url):
        try:
            work(url)
        except Exception as error:
            return {"error": str(error)}

    return run


def calling_it_invalid(url):
    try:
        Receipt.model_validate({})
    except ValueError as error:
        raise RuntimeError("Invalid refund data") from error


LOOKS_LIKE_A_DECLINE = {
    "tenacity's retry is refused": lambda url: by_tenacity(iter([f"{url}/drop", f"{url}/429"])),
    "tenacity's retry can't connect": lambda url: by_tenacity(iter([f"{url}/drop", nowhere()]), reraise=True),
    "urllib3's retry is refused": lambda url: by_urllib3(f"{url}/urllib3/then/400"),
    "a generated client's retry is refused": lambda url: by_openai(url, "/openai/then/429"),
    "a loop's retry is refused": lambda url: by_a_loop(f"{url}/drop", f"{url}/503"),
    "the receipt's page is missing": lambda url: requests.post(f"{url}/303").raise_for_status(),
    "HTTP 408": lambda url: post(f"{url}/408").raise_for_status(),
    "HTTP 409": lambda url: post(f"{url}/409").raise_for_status(),
    "a parser says not allowed": lambda url: yaml.safe_load("a: b: c"),
    "a validator's error is reworded": calling_it_invalid,
    "the reply lacks a field": lambda url: fail(ValueError("Response is missing field 'amount'")),
    "a field isn't found in the reply": lambda url: fail(RuntimeError("refund id not found in response")),
    "a returned KeyError": returning_its_error(lambda url: {}["refund"]),
    "a returned TypeError": returning_its_error(lambda url: post(f"{url}/200").status_code["id"]),
    "a returned validation error": returning_its_error(lambda url: Receipt.model_validate({"number": "x"})),
    "a returned decoding error": returning_its_error(lambda url: b"\xff".decode()),
    "a catch-all says that it failed": lambda url: {"error": "Refund failed. Please try again later."},
    "a catch-all says what failed": lambda url: "Failed to process the refund",
    "a catch-all blames the service": lambda url: {"error": "The payment service is unavailable"},
}
IS_A_DECLINE = {
    "a first attempt of tenacity's": lambda url: by_tenacity(iter([f"{url}/402"]), retry=tenacity.retry_never),
    "a first attempt of urllib3's": lambda url: by_urllib3(f"{url}/402"),
    "a first attempt of a generated client's": lambda url: by_openai(url, "/402"),
    "a first attempt of a loop's": lambda url: by_a_loop(f"{url}/402", f"{url}/402"),
    "a failure with a reason": lambda url: {"error": "Refund failed: the order is too old"},
    "a failure with a cause": lambda url: "Failed to refund because it has shipped",
    "a quoted value": lambda url: {"error": "Unsupported currency: 'XTS'"},
    "an order that isn't there": lambda url: {"error": "Could not find the order"},
}


@pytest.mark.parametrize("name", LOOKS_LIKE_A_DECLINE | IS_A_DECLINE)
def test_only_a_decline_of_the_write_itself_frees_it(name, url):
    guard, failure = Guard(once=ONCE), (LOOKS_LIKE_A_DECLINE | IS_A_DECLINE)[name]
    with suppress(Exception):
        guard.call(*REFUND, lambda: failure(url))
    assert next_run(guard) == ("ran" if name in IS_A_DECLINE else "outcome_unknown")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_before_there_is_a_connection_did_not_happen(is_async):
    async def by_httpx():
        async with httpx.AsyncClient(timeout=SOON, verify=False) as client:
            await client.post(address)

    # A listener whose queue is full leaves further connections waiting.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        address, guard = f"http://127.0.0.1:{full.getsockname()[1]}", Guard(once=ONCE)
        with pytest.raises((httpx.ConnectTimeout, requests.ConnectTimeout)):
            guard.call(*REFUND, lambda: play(by_httpx()) if is_async else requests.post(address, timeout=SOON))
    assert next_run(guard) == "ran"


@pytest.mark.parametrize("agent", FRAMEWORKS)
def test_arguments_that_the_framework_rejects_leave_the_write_free(agent):
    refund = refunding(lambda: "receipt")
    script = Script([("refund", {"order_id": 17, "amount": "all"})], [REFUND])
    assert ("receipt" in play(agent(Guard(once=ONCE), script, [refund])), refund.times) == (True, 1)


def raising(kind, refund):
    async def relay(order_id: int):
        try:
            return await refund(order_id)
        except Exception:
            raise kind("Try again.") from None

    return relay


HIDING_TOOLS = {
    "LangChain's handle_tool_error": lambda refund: (
        in_langchain,
        StructuredTool.from_function(None, raising(ToolException, refund), "refund", "Refund.", handle_tool_error=True),
    ),
    "Pydantic AI's ModelRetry": lambda refund: (in_pydantic_ai, pa.Tool(raising(pa.ModelRetry, refund), name="refund")),
    "Pydantic AI's timeout": lambda refund: (in_pydantic_ai, pa.Tool(refund, timeout=SOON)),
    "OpenAI Agents' timeout": lambda refund: (in_openai_agents, oa.function_tool(refund, timeout=SOON)),
    "OpenAI Agents' error function": lambda refund: (
        in_openai_agents,
        oa.function_tool(refund, failure_error_function=lambda *_: "Invalid. Try again."),
    ),
}


@pytest.mark.parametrize("build", HIDING_TOOLS.values(), ids=HIDING_TOOLS)
def test_a_frameworks_own_words_for_a_timeout_change_nothing(build):
    refund = refunding(lambda: asyncio.wait_for(asyncio.sleep(9), 4 * SOON))
    agent, tool = build(refund)
    assert "outcome_unknown" in play(agent(Guard(once=ONCE), Script([REFUND], [REFUND]), [tool]))
    assert refund.times == 1


@pytest.mark.parametrize(("reason", "then"), [("the card was declined", "ran"), ("'id'", "outcome_unknown")])
def test_an_mcp_servers_error_is_read_in_openai_agents(reason, then):
    class Refunds(Orders):
        async def list_tools(self, *args, **kwargs):
            return [Tool(name="refund", inputSchema={"type": "object", "properties": {}})]

        async def call_tool(self, *args, **kwargs):
            text = TextContent(type="text", text=f"Error executing tool refund: {reason}")
            return CallToolResult(content=[text], isError=True)

    guard = Guard(once=ONCE)
    play(oa.Runner.run(guarded(guard, sdk_agent(Script([REFUND]), mcp_servers=[Refunds()])), "Go"))
    assert next_run(guard) == then


SLOW_MCP_SERVER = """
import asyncio, sys
from mcp.server import MCPServer

async def work(order_id: int):
    with open(sys.argv[1], "a") as calls:
        print(order_id, file=calls)
    await asyncio.sleep(60)

server = MCPServer("payments", log_level="CRITICAL")
server.add_tool(work, "refund")
server.add_tool(work, "get_order")
server.run()
"""


def test_openai_agents_retries_an_mcp_call_unless_it_is_in_once(tmp_path):
    command = {"command": sys.executable, "args": ["-c", SLOW_MCP_SERVER, str(tmp_path / "calls")]}
    server = MCPServerStdio(command, True, None, 20, max_retry_attempts=1, retry_backoff_seconds_base=0)

    async def scene():
        async with server:
            await server.list_tools()
            server.session._session_read_timeout_seconds = 0.5  # the server takes longer than this to start
            agent = sdk_agent(Script([REFUND], [("get_order", {"order_id": 5})]), mcp_servers=[server])
            await oa.Runner.run(guarded(Guard(once=ONCE), agent), "Go")

    play(scene())
    assert (tmp_path / "calls").read_text().split() == ["17", "5", "5"]


def test_a_result_that_the_framework_rejects_has_happened():
    guard, refund = Guard(once=ONCE), refunding(lambda: {"number": "invalid"})
    play(ending_anyhow(in_openai_agents(guard, Script([REFUND]), [oa.function_tool(refund, output_type=Receipt)])))
    assert (refund.times, next_run(guard)) == (1, "outcome_unknown")


@pytest.mark.parametrize(("error", "times"), [(TimeoutError(), 1), (ConnectionRefusedError(), 3)])
@pytest.mark.parametrize("is_guard_outside", [True, False])
def test_retry_middleware_tries_again_only_what_did_not_happen(error, times, is_guard_outside):
    refund, retry = refunding(lambda: fail(error)), ToolRetryMiddleware(max_retries=2, initial_delay=0)
    middleware = [GraphGuard(Guard(once=ONCE)).middleware(), retry][:: 1 if is_guard_outside else -1]
    play(langchain_agent(None, Script([REFUND]), [refund], *middleware).ainvoke(task()))
    assert refund.times == times


@pytest.mark.parametrize("agent", EVERYWHERE)
def test_a_write_that_is_cancelled_half_way_never_runs_again(agent, tmp_path):
    guard, refund = Guard(once=ONCE, ledger=SQLiteLedger(tmp_path / "db")), refunding(lambda: asyncio.sleep(9))

    async def scene():
        run = asyncio.create_task(agent(guard, Script([REFUND]), [refund]))
        while not refund.times:
            await asyncio.sleep(0.01)
        run.cancel()

    play(scene())
    assert next_run(guard) == "outcome_unknown"


class SlowLedger(SQLiteLedger):
    """Its answer to the claim of a `once` write waits for the test."""

    def __init__(self, path):
        super().__init__(path)
        self.has_claimed, self.may_answer = threading.Event(), threading.Event()

    def claim(self, key):
        entry = super().claim(key)
        if key.startswith("once"):
            self.has_claimed.set()
            self.may_answer.wait(20)
        return entry


async def cancel_during_claim(ledger, run, cancel=None):
    earlier, running = asyncio.all_tasks(), asyncio.create_task(run)
    await asyncio.to_thread(ledger.has_claimed.wait, 20)
    (cancel or running.cancel)()
    await asyncio.sleep(SOON)
    if running.done() and not cancel:  # AutoGen leaves its tool's task running until the loop closes
        for orphan in asyncio.all_tasks() - earlier:
            orphan.cancel()
    ledger.may_answer.set()
    await asyncio.wait([running])


@pytest.mark.parametrize("agent", EVERYWHERE)
def test_a_write_that_is_cancelled_before_it_begins_is_free(agent, tmp_path):
    ledger, refund = SlowLedger(tmp_path / "db"), refunding(lambda: "receipt")
    guard = Guard(once=ONCE, ledger=ledger, wait=0)
    play(cancel_during_claim(ledger, agent(guard, Script([REFUND]), [refund])))
    assert (refund.times, next_run(guard)) == (0, "ran")


def test_a_write_whose_autogen_token_is_cancelled_before_it_begins_is_free(tmp_path):
    ledger, refund, token = SlowLedger(tmp_path / "db"), refunding(lambda: "receipt"), CancellationToken()
    guard = Guard(once=ONCE, ledger=ledger, wait=0)
    workbench = parts(guard, AutoGenModel(Script()), [refund])["workbench"]
    play(cancel_during_claim(ledger, workbench.call_tool(*REFUND, token), token.cancel))
    assert (refund.times, next_run(guard)) == (0, "ran")


KILLED_WORKERS = """
import os, signal, sys
from loopwatch import Guard, SQLiteLedger
from tests.support.guarded_agents import EVERYWHERE
from tests.support.scenes import play
from tests.support.scripts import Script

def refund(order_id: int) -> str:
    "Refund an order."
    os.kill(os.getpid(), signal.SIGKILL)

for n, agent in enumerate(EVERYWHERE):
    if not os.fork():
        guard = Guard(once={"refund": ["order_id"]}, ledger=SQLiteLedger(sys.argv[1]))
        play(agent(guard, Script([("refund", {"order_id": n})]), [refund]))
    assert os.wait()[1] == signal.SIGKILL
"""


@pytest.mark.slow
def test_a_write_whose_worker_was_killed_never_runs_again(tmp_path):
    assert python("-c", KILLED_WORKERS, str(tmp_path / "db")).returncode == 0
    guard, refund = Guard(once=ONCE, ledger=SQLiteLedger(tmp_path / "db"), wait=0), refunding(lambda: "receipt")
    for n, agent in enumerate(EVERYWHERE):
        assert "outcome_unknown" in play(agent(guard, Script([("refund", {"order_id": n})]), [refund]))
    assert refund.times == 0
