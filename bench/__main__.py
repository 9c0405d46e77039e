"""python -m bench [part ...]: measures Loopwatch on this machine. With no part named, all of them."""

import argparse
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from bench import agent, agent_cpu, growth, importing, ingest, litellm_proxy, live, long_prompts, orders, scale
from bench.live_traffic import Chat, LongRun
from bench.measure import other_server, show

# A part may return a rate, which is then compared with that of the server given by --beside.
PARTS: dict[str, Callable[[argparse.Namespace], float | None]] = {
    "live": lambda options: live.run(LongRun, options.runs or 1000, 0, options.seconds),
    "live-chats": lambda options: live.run(Chat, options.runs or 1000, 0, options.seconds),
    "live-services": lambda options: live.run(LongRun, options.runs or 1000, 0, options.seconds, services=5000),
    "live-prompts": lambda options: live.run(LongRun, options.runs or 300, 400_000, options.seconds),
    "ingest": lambda options: ingest.run(options.spans, options.phoenix),
    "import": lambda options: importing.run(options.spans),
    "long-prompts": lambda _: long_prompts.run(),
    "processor": lambda _: agent.processor(),
    "masking": lambda _: agent.masking(),
    "agent-cpu": lambda _: agent_cpu.run(),
    "guard-stalls": lambda _: import_module("bench.guard_stalls").run(),  # it loads four frameworks
    "client-guard": lambda _: import_module("bench.client_guard").run(),
    "litellm-proxy": lambda _: litellm_proxy.run(),
    "latency": lambda _: agent.latency(),
    "memory": lambda _: agent.memory(),
    "orders": lambda _: orders.run(),
    "one-more-turn": lambda _: growth.one_more_turn(),
    "beside-long-chats": lambda _: growth.beside_long_chats(),
    "long-run": lambda _: scale.long_run(),
    "large-store": lambda options: scale.large_store(options.largest),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
parser.add_argument("--beside", type=Path, help="the `loopwatch` command of another checkout, to compare with")
parser.add_argument("--phoenix", type=Path, help="the `phoenix` command of another environment, to compare with")
parser.add_argument("--runs", type=int, help="live runs at once (default: 1,000, or 300 with long prompts)")
parser.add_argument("--seconds", type=int, default=40, help="how long the live runs are measured")
parser.add_argument("--spans", type=int, default=400_000, help="spans that `ingest` and `import` send")
parser.add_argument("--largest", type=int, default=5_000_000, help="spans in the large store")


def main() -> None:
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or PARTS:
        rate = PARTS[name](options)
        if options.beside:
            print(f"With {options.beside}:", flush=True)
            other_server.set(options.beside)
            other_rate = PARTS[name](options)
            other_server.set(None)
            if rate and other_rate:
                show("this checkout beside that one", f"{rate / other_rate:.2f} times the rate")


if __name__ == "__main__":
    main()
