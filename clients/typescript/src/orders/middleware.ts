// Obeys orders at the model call, which is where the money is spent.

import { trace } from "@opentelemetry/api";
import { type LanguageModelMiddleware, simulateReadableStream } from "ai";
import { currentRun, Run } from "../runs.js";
import { attributesOf, kindOf, PREVENTED } from "../tracing/attributes.js";
import { safely } from "../warnings.js";
import { RUN_STOPPED, RunStopped, stampCall, stopReason } from "./obeying.js";

type Call = Parameters<NonNullable<LanguageModelMiddleware["wrapStream"]>>[0];
type Request = Call["params"];
type StreamPart = Awaited<ReturnType<Call["doStream"]>>["stream"] extends ReadableStream<infer Part> ? Part : never;

const ENDING = {
  finishReason: { unified: "stop", raw: undefined },
  usage: {
    inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
    outputTokens: { total: 0, text: 0, reasoning: 0 },
  },
} as const;

/** For `wrapLanguageModel`. A run that is stopped, paused or over its budget gets a final answer from this instead. */
export function guardMiddleware(): LanguageModelMiddleware {
  return {
    async wrapGenerate({ params, doGenerate }) {
      const text = await finalAnswer(params);
      return text ? { content: [{ type: "text", text }], warnings: [], ...ENDING } : doGenerate();
    },
    async wrapStream({ params, doStream }) {
      const text = await finalAnswer(params);
      return text ? { stream: streamOf(text) } : doStream();
    },
  };
}

async function finalAnswer(request: Request): Promise<string | undefined> {
  const run = currentRun() ?? new Run();
  if (!run.hasCalledModel) safely("read a prompt", () => takeOverTask(run, request));
  run.hasCalledModel = true;
  const reason = await stopReason(run);
  const span = trace.getActiveSpan();
  if (span && kindOf(attributesOf(span)) === "model") {
    // The AI SDK has already opened the call's span. The server neither counts nor prices one that is marked.
    if (reason) span.setAttribute(PREVENTED, RUN_STOPPED);
    else stampCall(span, run);
  }
  if (reason && !acceptsText(request)) throw new RunStopped(reason);
  return reason;
}

/** The calls that a first prompt holds after the user's last message were made by an earlier run or another worker. */
function takeOverTask(run: Run, { prompt }: Request): void {
  const task = prompt.slice(prompt.findLastIndex((message) => message.role === "user") + 1);
  for (const message of task.reverse()) {
    for (const part of message.role === "tool" ? message.content : []) {
      if (part.type === "tool-result") run.takeOver(part.toolCallId);
    }
  }
}

function acceptsText({ responseFormat, toolChoice }: Request): boolean {
  return responseFormat?.type !== "json" && toolChoice?.type !== "required" && toolChoice?.type !== "tool";
}

function streamOf(text: string): ReadableStream<StreamPart> {
  const id = "loopwatch";
  const chunks: StreamPart[] = [
    { type: "stream-start", warnings: [] },
    { type: "text-start", id },
    { type: "text-delta", id, delta: text },
    { type: "text-end", id },
    { type: "finish", ...ENDING },
  ];
  return simulateReadableStream({ chunks, initialDelayInMs: null, chunkDelayInMs: null });
}
