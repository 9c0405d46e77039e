// Holds a long poll open for the service's orders. Guards only read its latest answer, so no call waits on the network.

import { setTimeout as sleep } from "node:timers/promises";
import type { Attributes } from "@opentelemetry/api";
import type { Server } from "../server.js";
import { within } from "../timers.js";
import { label } from "../tracing/attributes.js";
import { safely } from "../warnings.js";
import { KnownOrders } from "./known-orders.js";

const FIRST_ANSWER_TIMEOUT_MS = 500;
const MAX_WAIT_SECONDS = 50; // proxies commonly cut a request at 60
const PAUSE_AFTER_ANSWER_MS = 200;
const PAUSE_WHILE_DOWN_MS = 2500; // short enough that a stop given before a restart still arrives in time
const PAUSE_WHILE_REFUSED_MS = 60_000; // a wrong token, or a server that is not Loopwatch

export class Listener {
  orders: KnownOrders;
  readonly #server: Server;
  readonly #service: string;
  #started: Promise<unknown> | undefined;

  constructor(server: Server, resource: Attributes) {
    this.#server = server;
    this.#service = label(resource["service.name"]) || "unknown_service";
    this.orders = new KnownOrders(label(resource["deployment.environment.name"] ?? resource["deployment.environment"]));
  }

  /** Waits briefly for the first answer, so that a process that starts during a pause begins no run. */
  start(): Promise<unknown> {
    this.#started ??= within(FIRST_ANSWER_TIMEOUT_MS, new Promise<void>((asked) => this.#keepListening(asked)));
    return this.#started;
  }

  async #keepListening(onAsked: () => void): Promise<never> {
    for (let pause = PAUSE_AFTER_ANSWER_MS; ; ) {
      pause = Math.min(pause * 2, await this.#ask());
      onAsked();
      await sleep(jittered(pause), undefined, { ref: false });
    }
  }

  /** Returns how far the pause before the next request may grow. */
  async #ask(): Promise<number> {
    const [known, wait, asked] = [this.orders.version, Math.round(jittered(MAX_WAIT_SECONDS)), performance.now()];
    const query = new URLSearchParams({ service: this.#service, known, wait: String(wait), changes: "1" });
    const { status, body } = await this.#server.request(`/v1/orders?${query}`, (wait + 10) * 1000);
    if (status === 200) {
      const orders = safely("read the server's orders", () => this.orders.updated(JSON.parse(body)));
      if (!orders) return PAUSE_WHILE_REFUSED_MS;
      this.orders = orders;
      return orders.version === known ? PAUSE_WHILE_DOWN_MS : PAUSE_AFTER_ANSWER_MS;
    }
    const hasWaited = performance.now() - asked > PAUSE_WHILE_DOWN_MS; // to the end, or until a proxy cut it short
    if (hasWaited) return PAUSE_AFTER_ANSWER_MS;
    return status === 0 || status === 304 || status >= 500 ? PAUSE_WHILE_DOWN_MS : PAUSE_WHILE_REFUSED_MS;
  }
}

/** From the upper half of the range, so that a fleet of agents doesn't ask all at once. */
function jittered(most: number): number {
  return (most * (1 + Math.random())) / 2;
}
