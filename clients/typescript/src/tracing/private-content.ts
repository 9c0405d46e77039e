// Keeps the content that Loopwatch captures off the spans themselves, which the application's exporters also get.

import type { Attributes, Span, Tracer } from "@opentelemetry/api";
import { factsIn, isFact } from "./content-off.js";

const contents = new WeakMap<Span, Attributes>();

export function privateContentOf(span: Span): Attributes | undefined {
  return contents.get(span);
}

export function addPrivateContent(span: Span, content: Attributes): void {
  contents.set(span, { ...contents.get(span), ...content });
}

/** The AI SDK records content through `startSpan` and `setAttributes`. */
export function withPrivateContent(tracer: Tracer): Tracer {
  return {
    startActiveSpan: tracer.startActiveSpan.bind(tracer),
    startSpan(name, options = {}, parent) {
      const span = tracer.startSpan(name, { ...options, attributes: factsIn(options.attributes ?? {}) }, parent);
      const setAttributes = span.setAttributes.bind(span);
      addPrivateContent(span, contentIn(options.attributes ?? {}));
      span.setAttributes = (attributes) => {
        addPrivateContent(span, contentIn(attributes));
        return setAttributes(factsIn(attributes));
      };
      return span;
    },
  };
}

function contentIn(attributes: Attributes): Attributes {
  return Object.fromEntries(Object.entries(attributes).filter(([key]) => !isFact(key)));
}
