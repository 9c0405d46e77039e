// What every Node agent shares: its task, its tool, and its report to the recorder.
import { writeFileSync } from "node:fs";
import { z } from "zod";

export const STEP_LIMIT = Number(process.env.RECORDER_STEP_LIMIT);
export const AGENT_NAME = "support";
export const MODEL = "gpt-4o-mini";
export const INSTRUCTIONS = "You help customers with their orders.";
export const TASK = "Where is my order?";

const toolCalls: object[] = [];

export const lookupOrders = {
  description: "Look up a customer's recent orders.",
  inputSchema: z.object({ customer: z.string(), limit: z.number() }),
  execute: async (input: { customer: string; limit: number }) => {
    toolCalls.push({ name: "lookup_orders", arguments: input });
    if (input.customer.startsWith("broken")) throw new Error("order service unavailable");
    return `no orders for ${input.customer}`;
  },
};

export function report(setup: string[], returned: string): void {
  writeFileSync(process.env.RECORDER_REPORT!, JSON.stringify({ setup, outcome: { returned }, tool_calls: toolCalls }));
}
