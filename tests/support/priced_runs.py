"""Honest runs of a chosen shape and price, with cache figures, for the tests about cost."""

import json

from tests.support.story import Story, new_id

POLICY = "\n".join(f"Rule {number}: answer in the customer's language." for number in range(1, 41))


class PricedStory(Story):
    """Its prompt starts at `tokens`, and grows by each output and result. A cache serves the prompt before."""

    def __init__(self, service="shop", model="gpt-4o", tokens=2500, output=60, reasoning=0, cache="warm", **options):
        """`cache` is "warm", "missed" or "unreported". `system` gives the system prompt for a call's number."""
        self.system, self.tools = options.pop("system", lambda call: POLICY), options.pop("tools", None)
        self.output, self.reasoning, self.cache = output, reasoning, cache
        self.cached, self.calls = tokens - 100, 0
        super().__init__(service, model=model, tokens=tokens, **options)

    def think(self, *parts, error=None):
        super().think(*parts, error=error)
        usage = {
            "gen_ai.provider.name": "anthropic" if "claude" in self.model else "openai",
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": self.system(self.calls)}]),
            "gen_ai.usage.output_tokens": self.output + self.reasoning,
            "gen_ai.usage.reasoning.output_tokens": self.reasoning,
        }
        if self.cache != "unreported":
            usage["gen_ai.usage.cache_read.input_tokens"] = self.cached if self.cache == "warm" else 0
        if self.tools:
            usage["gen_ai.tool.definitions"] = json.dumps(self.tools)
        self.spans[-1].attributes.update(usage)
        self.cached, self.tokens, self.calls = self.tokens, self.tokens + self.output, self.calls + 1
        return self

    def work(self, calls=2, tool="lookup", result_tokens=200):
        for _ in range(calls):
            self.call(tool, {"id": new_id()}, new_id())
            self.tokens += result_tokens
        return self


def priced_runs(count, calls=3, result_tokens=200, **options):
    """Finished runs of so many model calls each. With the defaults, one costs about 1.3 cents."""
    return [PricedStory(**options).work(calls - 1, result_tokens=result_tokens).finish() for _ in range(count)]
