// The agent that both versions of the Vercel AI SDK run.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { registerOtlpTracerProvider } from "./plain_otlp.ts";
import { INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookupOrders, report } from "./scenario.ts";

export async function play(setup: string[], telemetryOptions: object): Promise<void> {
  const provider = registerOtlpTracerProvider();
  const result = await generateText({
    model: openai.chat(MODEL),
    system: INSTRUCTIONS,
    prompt: TASK,
    tools: { lookup_orders: tool(lookupOrders) },
    stopWhen: stepCountIs(STEP_LIMIT),
    ...telemetryOptions,
  });
  await provider.shutdown();

  const call = `generateText({ ...${JSON.stringify(telemetryOptions)} })`;
  report(["provider.register()", ...setup, call], result.finishReason);
}
