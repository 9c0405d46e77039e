"""Whether the engine's work follows what is new: in long chats, and in one long trace."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from bench.agent import alert_delays, show_delays
from bench.load import BATCH, post_all, request_of
from bench.measure import cpu_seconds, cpu_share, server_with_webhook, show, wait_until_idle
from loopwatch_collector.model.span import Span
from tests.support.servers import Server
from tests.support.story import Story

Turns = Iterator[list[Span]]  # the spans of each next turn of one run
RUNS = 20  # side by side, so that the fixed cost of a tick doesn't hide that of a turn
MEASURED_TURNS = 20
BUSY_CHATS, BUSY_CHAT_TURNS = 40, 450
PAUSE_IN_CHAT = 5  # seconds between two turns of one chat: the 40 chats send 32 spans/s
WINDOW = 4  # messages in a prompt, so that a late turn has no more bytes than an early one


def chat(number: int) -> Turns:
    """One trace a turn: a question, a tool call and an answer."""
    story = Story("chats", time.time() - 3600, conversation=f"chat-{number}", history=WINDOW)
    for turn in itertools.count():
        story.new_trace(after=1).user(f"Where is order {turn}?").call("find", {"order": turn}, f"In depot {turn}.")
        spans, story.spans = story.finish().spans, []
        yield spans


def long_trace(number: int) -> Turns:
    story = Story("worker", time.time() - 3600, history=WINDOW)
    for turn in itertools.count():
        spans, story.spans = story.call("read", {"book": number, "page": turn}, f"Page {turn}.").spans, []
        yield spans


def _send_turns(server: Server, runs: Sequence[Turns], turns: int) -> None:
    spans = [span for _ in range(turns) for run in runs for span in next(run)]
    post_all(server.url, (request_of(spans[at : at + BATCH]) for at in range(0, len(spans), BATCH)), senders=1)


def _cpu_a_turn(kind: Callable[[int], Turns], length: int) -> float:
    """The server's CPU seconds, less what it takes when idle."""
    runs = [kind(number) for number in range(RUNS)]
    with server_with_webhook() as (server, _):
        _send_turns(server, runs, length)
        wait_until_idle(server)
        idle = cpu_share(server, 20)
        began, before = time.monotonic(), cpu_seconds(server)
        for _turn in range(MEASURED_TURNS):
            _send_turns(server, runs, 1)
            wait_until_idle(server)
        used = cpu_seconds(server) - before - idle * (time.monotonic() - began)
    return used / (RUNS * MEASURED_TURNS)


def one_more_turn() -> None:
    for name, kind, length in (("a chat", chat, 45), ("one trace", long_trace, 200)):
        short, long = _cpu_a_turn(kind, length), _cpu_a_turn(kind, 10 * length)
        figure = f"{short * 1000:.1f} and {long * 1000:.1f} ms of CPU, {long / short:.2f} times"
        show(f"one more turn in {name} of {length} and {10 * length:,}", figure)


def beside_long_chats() -> None:
    chats, stop = [chat(number) for number in range(BUSY_CHATS)], threading.Event()

    def keep_chatting(server: Server) -> None:
        for turns in itertools.cycle(chats):
            if stop.wait(PAUSE_IN_CHAT / BUSY_CHATS):
                return
            threading.Thread(target=post_all, args=[server.url, [request_of(next(turns))], 1]).start()

    with server_with_webhook() as (server, hook):
        _send_turns(server, chats, BUSY_CHAT_TURNS)
        wait_until_idle(server)
        chatting = threading.Thread(target=keep_chatting, args=[server])
        chatting.start()
        try:
            delays = alert_delays(server, hook)
        finally:
            stop.set()
            chatting.join()
    show_delays(f"an alert beside {BUSY_CHATS} chats of {BUSY_CHAT_TURNS} turns", delays)
