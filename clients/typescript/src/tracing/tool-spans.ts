// Spans for plain tool functions. The AI SDK makes those of its own tools.

import { context, SpanStatusCode, trace } from "@opentelemetry/api";
import { asJson } from "../json.js";
import type { Call } from "../once/claims.js";
import { safely } from "../warnings.js";
import { CALL_ID, OPERATION, SCOPE, TOOL_ARGUMENTS, TOOL_NAME, TOOL_RESULT } from "./attributes.js";
import { addPrivateContent } from "./private-content.js";

export async function inToolSpan<T>({ tool, id, input, run }: Call, execute: () => Promise<T>): Promise<T> {
  const attributes = { [OPERATION]: "execute_tool", [TOOL_NAME]: tool, ...(id && { [CALL_ID]: id }) };
  const span = trace.getTracer(SCOPE).startSpan(`execute_tool ${tool}`, { attributes }, run.parentContext());
  const record = (key: string, value: unknown) =>
    span.isRecording() &&
    safely("record a tool call", () => addPrivateContent(span, { [key]: JSON.stringify(asJson(value)) }));
  record(TOOL_ARGUMENTS, input);
  try {
    const output = await context.with(trace.setSpan(context.active(), span), execute);
    record(TOOL_RESULT, output);
    return output;
  } catch (error) {
    span.setStatus({ code: SpanStatusCode.ERROR });
    if (error instanceof Error) span.setAttribute("error.type", error.name);
    record(TOOL_RESULT, error instanceof Error ? error.message : error);
    throw error;
  } finally {
    span.end();
  }
}
