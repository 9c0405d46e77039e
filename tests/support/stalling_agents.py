"""Real agents whose calls never return. As a program, it runs them side by side until its input is closed."""

import asyncio
import os
import socket
import sys
from contextlib import suppress

from opentelemetry import trace

import loopwatch
from loopwatch_collector import internal_errors
from tests.support import agents

CASES = ("tool", "model", "inner", "cancelled")  # inner: a tool runs another agent, whose model hangs


class Shop(agents.Shop):
    def __init__(self, work):
        self.work = work

    def tools(self):
        async def lookup_orders(customer: str, limit: int) -> str:
            """List a customer's orders."""
            await self.work()
            return "none"

        return [lookup_orders]


async def never():
    await asyncio.Event().wait()


async def main(model, *frameworks):
    internal_errors.raise_errors = True
    loopwatch.instrument("shop")
    silent = socket.create_server(("127.0.0.1", 0))  # accepts connections, and never answers
    silent_url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"

    async def run(framework, case):
        agent, url = getattr(agents, framework), f"{model}/{framework}-{case}/cached_tokens/v1"
        with trace.get_tracer("app").start_as_current_span("request") as span:
            print(framework, case, f"{span.get_span_context().trace_id:032x}", flush=True)
            if case == "tool":
                await agent(url, Shop(never))
            elif case == "model":
                await agent(silent_url, Shop(never))
            elif case == "inner":
                await agent(url, Shop(lambda: agents.pydantic_ai(silent_url, Shop(never))))
            else:
                began = asyncio.Event()
                task = asyncio.create_task(agent(url, Shop(lambda: began.set() or never())))
                await began.wait()
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task
                await never()

    tasks = [asyncio.create_task(run(framework, case)) for framework in frameworks for case in CASES]
    await asyncio.to_thread(sys.stdin.read)
    os._exit(sum(task.done() for task in tasks))  # as a worker ends, with no call cancelled


if __name__ == "__main__":
    from agents import set_trace_processors

    set_trace_processors([])  # the default processor uploads traces to OpenAI
    asyncio.run(main(*sys.argv[1:]))
