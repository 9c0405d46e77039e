// What both AI SDK versions share: the task, the tool, and the report to the recorder.
import { writeFileSync } from "node:fs";
import { openai } from "@ai-sdk/openai";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { defaultResource, detectResources, envDetector } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const toolCalls: object[] = [];

const lookupOrders = tool({
  description: "Look up a customer's recent orders.",
  inputSchema: z.object({ customer: z.string(), limit: z.number() }),
  execute: async (input) => {
    toolCalls.push({ name: "lookup_orders", arguments: input });
    if (input.customer.startsWith("broken")) throw new Error("order service unavailable");
    return `no orders for ${input.customer}`;
  },
});

export async function play(setup: string[], telemetryOptions: object): Promise<void> {
  const provider = new NodeTracerProvider({
    resource: defaultResource().merge(detectResources({ detectors: [envDetector] })),
    spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
  });
  provider.register();

  const result = await generateText({
    model: openai.chat("gpt-4o-mini"),
    system: "You help customers with their orders.",
    prompt: "Where is my order?",
    tools: { lookup_orders: lookupOrders },
    stopWhen: stepCountIs(Number(process.env.RECORDER_STEP_LIMIT)),
    ...telemetryOptions,
  });
  await provider.shutdown();

  const report = {
    setup: ["provider.register()", ...setup, `generateText({ ...${JSON.stringify(telemetryOptions)} })`],
    outcome: { returned: result.finishReason },
    tool_calls: toolCalls,
  };
  writeFileSync(process.env.RECORDER_REPORT!, JSON.stringify(report));
}
