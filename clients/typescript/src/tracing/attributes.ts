// The span attributes that the server reads, and how it spells their values.

import type { Attributes, Span } from "@opentelemetry/api";
import { firstCharacters } from "../json.js";

export const SCOPE = "loopwatch.node";
export const USER = "user.id";
export const CONVERSATION = "gen_ai.conversation.id";
export const OPERATION = "gen_ai.operation.name";
export const TOOL_ARGUMENTS = "gen_ai.tool.call.arguments";
export const TOOL_RESULT = "gen_ai.tool.call.result";
export const TOOL_NAME = "gen_ai.tool.name";
export const CALL_ID = "gen_ai.tool.call.id";
export const GUARDED_RUN = "loopwatch.guard.run";
export const PREVENTED = "loopwatch.guard.prevented";
export const MAX_LABEL_LENGTH = 256;

type Kind = "agent" | "model" | "tool";
const KINDS: Record<string, Kind> = { invoke_agent: "agent", chat: "model", execute_tool: "tool" };

export function kindOf(attributes: Attributes): Kind | undefined {
  return KINDS[String(attributes[OPERATION])];
}

/** Empty for a span that is not recorded. */
export function attributesOf(span: (Span & { attributes?: Attributes }) | undefined): Attributes {
  return span?.attributes ?? {};
}

/** A name or an id. Empty for a value that can't be one. */
export function label(value: unknown): string {
  return ["string", "number", "boolean"].includes(typeof value) ? firstCharacters(String(value), MAX_LABEL_LENGTH) : "";
}
