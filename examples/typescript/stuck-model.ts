// A stand-in model that asks for the same lookup whatever it is told.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { MockLanguageModelV4 } from "ai/test";

const THINKING_MS = 100;

export const stuckModel = new MockLanguageModelV4({
  // A real model's name, so that the wasted tokens have a price.
  provider: "openai",
  modelId: "gpt-4o-mini",
  doGenerate: async () => {
    await sleep(THINKING_MS);
    return {
      content: [
        {
          type: "tool-call",
          toolCallId: `call_${randomUUID()}`,
          toolName: "lookup_orders",
          input: JSON.stringify({ customer: "ada@example.com" }),
        },
      ],
      finishReason: { unified: "tool-calls", raw: "tool_calls" },
      usage: {
        inputTokens: { total: 1000, noCache: 1000, cacheRead: 0, cacheWrite: 0 },
        outputTokens: { total: 50, text: 50, reasoning: 0 },
      },
      warnings: [],
    };
  },
});
