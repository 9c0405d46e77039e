// What `instrument()` has set up, for the guards. Without it they still run calls once, but hear no orders.

import type { Attributes } from "@opentelemetry/api";
import type { Seal } from "./hashing.js";
import type { Listener } from "./orders/listener.js";
import type { Sender } from "./tracing/sender.js";

export interface Connection {
  listener: Listener;
  sender: Sender;
  seal: Seal;
  resource: Attributes;
}

export const connection: { current?: Connection } = {};
