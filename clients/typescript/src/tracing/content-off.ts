// A span with hashes in place of its content.

import type { Attributes } from "@opentelemetry/api";
import { resourceFromAttributes } from "@opentelemetry/resources";
import type { ReadableSpan } from "@opentelemetry/sdk-trace-node";
import type { Hasher, Seal } from "../hashing.js";
import { type Json, parsedIfJson } from "../json.js";
import { kindOf, OPERATION, TOOL_ARGUMENTS, TOOL_NAME, TOOL_RESULT } from "./attributes.js";

// Allow-lists, since any other attribute may hold text of the conversation.
const FACTS = new RegExp(
  "^(?:gen_ai\\.(?:(?:operation|provider|agent|tool)\\.name|tool\\.call\\.id|conversation\\.id|request\\.model" +
    "|response\\.(?:model|id|finish_reasons)|usage\\..+)" +
    "|(?:user|enduser|session)\\.id|server\\.(?:address|port)|error\\.type|loopwatch\\.guard\\..+)$",
);
const RESOURCE_FACTS = /^(?:(?:service|deployment|telemetry|k8s|cloud)\..+|host\.name|process\.pid|container\.id)$/;

export type SpanFilter = (span: ReadableSpan) => ReadableSpan;

export function isFact(key: string): boolean {
  return FACTS.test(key);
}

export function factsIn(attributes: Attributes, facts = FACTS): Attributes {
  return Object.fromEntries(Object.entries(attributes).filter(([key]) => facts.test(key)));
}

export function withoutContent(hasher: Hasher, seal: Seal): SpanFilter {
  const hashOf = (value: Json) => seal.hash(hasher.hash(value));
  return (span) => {
    const attributes: Attributes = { ...factsIn(span.attributes), "loopwatch.content_off": true };
    const { [TOOL_ARGUMENTS]: given, [TOOL_RESULT]: result } = span.attributes;
    if (typeof given === "string") attributes["loopwatch.tool.args_hash"] = hashOf(parsedIfJson(given));
    // Without it, a call whose result keeps changing would count as a loop.
    if (typeof result === "string") attributes[TOOL_RESULT] = lettersOnly(hashOf(parsedIfJson(result)));
    const subject = attributes[TOOL_NAME] ?? attributes["gen_ai.request.model"] ?? "";
    return {
      ...span,
      // Some applications put the question in a span's name.
      name: kindOf(attributes) ? `${attributes[OPERATION]} ${subject}` : `span ${seal.digest(span.name).slice(0, 8)}`,
      attributes,
      resource: resourceFromAttributes(factsIn(span.resource.attributes, RESOURCE_FACTS)),
      status: { code: span.status.code },
      events: [],
      links: [],
    };
  };
}

/** The server ignores what looks like an id when it compares results. */
function lettersOnly(hash: string): string {
  return hash.replace(/\d/g, (digit) => "ghijklmnop".charAt(Number(digit)));
}
