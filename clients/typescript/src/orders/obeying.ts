// Whether an order ends a run, and the marks that tell the server what the guard did.

import { type Span, trace } from "@opentelemetry/api";
import { type Connection, connection } from "../connection.js";
import { orderKey } from "../hashing.js";
import { type Run, spanAndAncestors } from "../runs.js";
import { attributesOf, CONVERSATION, GUARDED_RUN, label, SCOPE, USER } from "../tracing/attributes.js";
import { safely } from "../warnings.js";
import type { Order } from "./known-orders.js";

export const RUN_STOPPED = "run_stopped";
// What these words of a budget's `spend_by` stand for.
const ALIASES: Record<string, string[]> = {
  user: [USER, "enduser.id"],
  conversation: [CONVERSATION, "session.id"],
  service: ["service.name"],
};

/** An order has ended the run where no text can be its answer. The message is the reason. */
export class RunStopped extends Error {
  override name = "RunStopped";
}

/** The run's final answer, if an order covers it. The first time, this also tells the server. */
export async function stopReason(run: Run): Promise<string | undefined> {
  const { current } = connection;
  if (!current) return undefined;
  await current.listener.start();
  return safely("look for an order", () => {
    const order = current.listener.orders.covering([...run.stopKeys, ...subjectKeys(run, current)]);
    if (order && run.obeyedOrder !== order.id) markStop(run, order);
    return order && `Stopped by Loopwatch: ${order.reason.replace(/\.$/, "")}.`;
  });
}

/** Names the run on a call's span, so that the server can stop that run and no other in the trace. */
export function stampCall(span: Span, run: Run): void {
  run.isGuarded = true;
  span.setAttribute(GUARDED_RUN, run.id);
  if (!connection.current?.listener.orders.version)
    span.setAttribute("loopwatch.guard.ignores_orders", "not_listening");
}

/** For each budget, the nearest value of its attribute. A server that stores no names sends sealed keys. */
function subjectKeys(run: Run, { listener, seal, resource }: Connection): string[] {
  const holders = [run.labels, ...[...spanAndAncestors(trace.getActiveSpan())].map(attributesOf), resource];
  return [...listener.orders.attributes].flatMap((attribute) => {
    const names = holders.flatMap((holder) => (ALIASES[attribute] ?? [attribute]).map((key) => label(holder[key])));
    const name = names.find(Boolean);
    if (!name) return [];
    const key = orderKey(attribute, name);
    return [key, seal.digest(key)];
  });
}

function markStop(run: Run, order: Order): void {
  run.obeyedOrder = order.id;
  const attributes = {
    "loopwatch.guard.stopped": order.kind,
    "loopwatch.guard.order": order.id,
    [GUARDED_RUN]: run.id,
  };
  // Spans start on whole milliseconds, and the server must see this one after the run's last call.
  const startTime = new Date(Date.now() + 1);
  const mark = trace
    .getTracer(SCOPE)
    .startSpan("guard told the run to stop", { attributes, startTime }, run.parentContext());
  mark.end(startTime);
}
