// Follows spans into their runs, and makes Loopwatch's own copy of each one that ends.

import { type Attributes, type Context, trace } from "@opentelemetry/api";
import type { Resource } from "@opentelemetry/resources";
import type { ReadableSpan, Span, SpanProcessor } from "@opentelemetry/sdk-trace-node";
import { stampCall } from "../orders/obeying.js";
import { noteStart, runOf, spanAndAncestors } from "../runs.js";
import { safely } from "../warnings.js";
import { attributesOf, kindOf, label, MAX_LABEL_LENGTH } from "./attributes.js";
import type { SpanFilter } from "./content-off.js";
import { privateContentOf } from "./private-content.js";
import type { Sender } from "./sender.js";

export class Processor implements SpanProcessor {
  readonly #sender: Sender;
  readonly #resource: Resource;
  readonly #filter: SpanFilter;

  constructor(sender: Sender, resource: Resource, filter: SpanFilter = (span) => span) {
    this.#sender = sender;
    this.#resource = resource;
    this.#filter = filter;
  }

  onStart(span: Span, parent: Context): void {
    safely("follow a span", () => {
      noteStart(span, trace.getSpan(parent));
      const run = runOf(span);
      if (run?.isGuarded && kindOf(span.attributes) === "tool") stampCall(span, run);
    });
  }

  onEnd(span: Span): void {
    safely("read a span", () => {
      const run = runOf(span);
      if (run && kindOf(span.attributes) === "model") run.hasCalledModel = true;
      const copy = this.#filter(this.#copyOf(span));
      // The application gave the labels to Loopwatch by name, so they go even with content off.
      this.#sender.add({ ...copy, attributes: { ...copy.attributes, ...run?.labels } });
    });
  }

  forceFlush(): Promise<void> {
    return this.#sender.flush();
  }

  shutdown(): Promise<void> {
    return this.#sender.flush();
  }

  #copyOf(span: Span): ReadableSpan {
    const inherited = kindOf(span.attributes) === "model" && { "loopwatch.inherited": inheritedBy(span) };
    return {
      ...span,
      // These are on the span's prototype, which a spread leaves out.
      spanContext: () => span.spanContext(),
      duration: span.duration,
      ended: span.ended,
      droppedAttributesCount: span.droppedAttributesCount,
      droppedEventsCount: span.droppedEventsCount,
      droppedLinksCount: span.droppedLinksCount,
      resource: this.#resource,
      attributes: { ...span.attributes, ...privateContentOf(span), ...inherited },
    };
  }
}

/** The short attributes of the spans around a call. Those spans are sent last, which is too late for a budget. */
function inheritedBy(call: Span): string {
  const isShort = ([key, value]: [string, unknown]) =>
    !key.startsWith("gen_ai.") && label(value) && String(value).length <= MAX_LABEL_LENGTH;
  const bySpan: Record<string, Attributes> = {};
  for (const span of [...spanAndAncestors(call)].slice(1)) {
    const short = Object.entries(attributesOf(span)).filter(isShort);
    if (short.length) bySpan[span.spanContext().spanId] = Object.fromEntries(short);
  }
  return JSON.stringify(bySpan);
}
