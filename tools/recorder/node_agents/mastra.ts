// A Mastra agent with Mastra's own OpenTelemetry exporter.
import { openai } from "@ai-sdk/openai";
import { Mastra } from "@mastra/core";
import { Agent } from "@mastra/core/agent";
import { createTool } from "@mastra/core/tools";
import { Observability } from "@mastra/observability";
import { OtelExporter } from "@mastra/otel-exporter";
import { AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookupOrders, report } from "./scenario.ts";

const endpoint = `${process.env.OTEL_EXPORTER_OTLP_ENDPOINT}/v1/traces`;
const exporters = [new OtelExporter({ provider: { custom: { endpoint, protocol: "http/json" } } })];
const observability = new Observability({
  configs: { otel: { serviceName: process.env.OTEL_SERVICE_NAME!, exporters } },
});

const agent = new Agent({
  id: AGENT_NAME,
  name: AGENT_NAME,
  instructions: INSTRUCTIONS,
  model: openai.chat(MODEL),
  tools: { lookup_orders: createTool({ id: "lookup_orders", ...lookupOrders }) },
});
const mastra = new Mastra({ agents: { agent }, observability });
const result = await mastra.getAgent("agent").generate(TASK, { maxSteps: STEP_LIMIT });
await observability.flush();
await mastra.shutdown();

report(
  [
    'const exporters = [new OtelExporter({ provider: { custom: { endpoint, protocol: "http/json" } } })]',
    "new Mastra({ observability: new Observability({ configs: { otel: { serviceName, exporters } } }) })",
  ],
  result.text,
);
