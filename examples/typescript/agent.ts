// A support agent that repeats one tool call until its step limit.
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";
import { stuckModel } from "./stuck-model.ts";
import { endpoint, tracerProvider } from "./telemetry.ts";

const lookupOrders = tool({
  description: "Look up a customer's recent orders.",
  inputSchema: z.object({ customer: z.string() }),
  execute: async ({ customer }) => {
    console.log(`lookup_orders(${customer})`);
    return `no orders for ${customer}`;
  },
});

const result = await generateText({
  model: stuckModel,
  prompt: "Where is my order? I am ada@example.com.",
  tools: { lookup_orders: lookupOrders },
  stopWhen: stepCountIs(8),
  telemetry: { functionId: "support" },
});
console.log(`Stopped after ${result.steps.length} steps.`);

try {
  await tracerProvider.shutdown(); // Sends the spans that are still queued.
  console.log(`Sent the spans to ${endpoint}.`);
} catch (error) {
  console.error(`Could not send the spans to ${endpoint}: ${error}`);
  process.exitCode = 1;
}
