"""python -m bench [part ...]: measures Loopwatch on this machine. With no part named, all of them."""

import argparse
from collections.abc import Callable
from pathlib import Path

from bench import agent, growth, ingest, long_prompts, orders, scale

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts",
    nargs="*",
    help="ingest, long-prompts, processor, masking, latency, memory, orders, one-more-turn, beside-long-chats, "
    "long-run, large-store",
)
parser.add_argument("--phoenix", type=Path, help="the `phoenix` command of another environment, to compare with")
parser.add_argument("--largest", type=int, default=5_000_000, help="spans in the large store")

if __name__ == "__main__":
    options = parser.parse_args()
    parts: dict[str, Callable[[], None]] = {
        "ingest": lambda: ingest.run(options.phoenix),
        "long-prompts": long_prompts.run,
        "processor": agent.processor,
        "masking": agent.masking,
        "latency": agent.latency,
        "memory": agent.memory,
        "orders": orders.run,
        "one-more-turn": growth.one_more_turn,
        "beside-long-chats": growth.beside_long_chats,
        "long-run": scale.long_run,
        "large-store": lambda: scale.large_store(options.largest),
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name]()
