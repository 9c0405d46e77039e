// A LangChain.js agent under OpenInference.
import { LangChainInstrumentation } from "@arizeai/openinference-instrumentation-langchain";
import * as CallbackManagerModule from "@langchain/core/callbacks/manager";
import { awaitAllCallbacks } from "@langchain/core/callbacks/promises";
import { ChatOpenAI } from "@langchain/openai";
import { createAgent, tool } from "langchain";
import { registerOtlpTracerProvider } from "./plain_otlp.ts";
import { AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookupOrders, report } from "./scenario.ts";

const GRAPH_STEPS_PER_TURN = 2; // the model's node, then the tools' node

const provider = registerOtlpTracerProvider();
new LangChainInstrumentation().manuallyInstrument(CallbackManagerModule);

const { execute, description, inputSchema } = lookupOrders;
const agent = createAgent({
  name: AGENT_NAME,
  model: new ChatOpenAI({ model: MODEL, configuration: { baseURL: process.env.OPENAI_BASE_URL } }),
  systemPrompt: INSTRUCTIONS,
  tools: [tool(execute, { name: "lookup_orders", description, schema: inputSchema })],
});
const state = await agent.invoke(
  { messages: [{ role: "user", content: TASK }] },
  { recursionLimit: STEP_LIMIT * GRAPH_STEPS_PER_TURN },
);
await awaitAllCallbacks();
await provider.shutdown();

report(
  ["provider.register()", "new LangChainInstrumentation().manuallyInstrument(CallbackManagerModule)"],
  state.messages.at(-1)!.text,
);
