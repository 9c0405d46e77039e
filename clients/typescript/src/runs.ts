// Which run a call belongs to. Each `generateText` or `streamText` is a run, and so is each `withRun`.

import { AsyncLocalStorage } from "node:async_hooks";
import { randomBytes } from "node:crypto";
import { type Attributes, type Context, context, type Span, trace } from "@opentelemetry/api";
import { isRandomId } from "./call-ids.js";
import { orderKey } from "./hashing.js";
import { attributesOf, CONVERSATION, kindOf, label, SCOPE, USER } from "./tracing/attributes.js";

const MAX_TAKEN_OVER = 200;

export interface RunOptions {
  /** The end user's id. */
  user?: string | number;
  /** The id of one user's conversation, or of one job. Its workers share the results of its calls. */
  conversation?: string | number;
  /** Others that a budget goes by, such as `{ "tenant.id": "acme" }`. */
  attributes?: Attributes;
}

export class Run {
  readonly id = randomBytes(12).toString("hex");
  /** What a stop may name it by. */
  readonly stopKeys = new Set([orderKey("run", this.id)]);
  readonly labels: Attributes;
  hasCalledModel = false;
  isGuarded = false;
  obeyedOrder = "";
  #span: Span | undefined;

  constructor(labels: Attributes = {}) {
    this.labels = labels;
  }

  get conversation(): string {
    return label(this.labels[CONVERSATION]);
  }

  /** Only for a call that this run's model did not ask for: a model cache gives two users the same id. */
  takeOver(callId: string, tool = ""): void {
    if (this.stopKeys.size <= MAX_TAKEN_OVER && isRandomId(callId, tool)) {
      this.stopKeys.add(orderKey("call", label(callId)));
    }
  }

  /**
   * Where a span of the guard's own goes. With no span around them, plain tool calls get a root to share. It is not
   * started sooner, because `withRun` ends before a stream does, and the server takes an ended root for an ended run.
   */
  parentContext(): Context {
    if (trace.getActiveSpan() || enclosing.getStore() !== this) return context.active();
    this.#span ??= trace.getTracer(SCOPE).startSpan("run");
    return trace.setSpan(context.active(), this.#span);
  }

  end(): void {
    this.#span?.end();
  }
}

interface Place {
  run: Run | undefined;
  parent: Span | undefined;
}

const enclosing = new AsyncLocalStorage<Run>();
const places = new WeakMap<Span, Place>();
const spansAround = new WeakMap<Run, Span | undefined>();

/** Gives all the model and tool calls that `work` begins a user and a conversation. */
export async function withRun<T>(options: RunOptions, work: () => T): Promise<Awaited<T>> {
  const given = Object.entries({ ...options.attributes, [USER]: options.user, [CONVERSATION]: options.conversation });
  const named = given.map(([key, value]) => [key, label(value)]).filter(([, name]) => name);
  const run = new Run({ ...currentRun()?.labels, ...Object.fromEntries(named) });
  spansAround.set(run, trace.getActiveSpan());
  try {
    return await enclosing.run(run, work);
  } finally {
    run.end();
  }
}

export function currentRun(): Run | undefined {
  return runInside(trace.getActiveSpan());
}

/** The span's run, unless a `withRun` was entered inside that span. */
function runInside(span: Span | undefined): Run | undefined {
  const entered = enclosing.getStore();
  return entered && spansAround.get(entered) === span ? entered : ((span && runOf(span)) ?? entered);
}

export function runOf(span: Span): Run | undefined {
  return places.get(span)?.run;
}

export function noteStart(span: Span, parent: Span | undefined): void {
  const around = runInside(parent);
  const run = kindOf(attributesOf(span)) === "agent" ? new Run(around?.labels) : around;
  places.set(span, { run, parent });
}

/** Nearest first. */
export function* spanAndAncestors(innermost: Span | undefined): Generator<Span> {
  for (let span = innermost; span; span = places.get(span)?.parent) yield span;
}
