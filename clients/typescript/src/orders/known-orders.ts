// A snapshot of a service's orders. model/orders.py in the collector defines what the server sends.

export interface Order {
  id: string;
  kind: "stop" | "pause" | "budget";
  reason: string;
  keys?: string[];
  attribute?: string;
  environment?: string;
  seconds_left?: number | null;
}

/** With `since`, it holds only what has changed after that version. */
interface Answer {
  version: string;
  orders: Order[];
  since?: string;
  removed?: string[];
}

type ActiveOrder = Order & { until: number };
const EVERY_RUN = ""; // the key of a pause, which has none of its own

export class KnownOrders {
  readonly version: string;
  /** What the budgets go by. */
  readonly attributes = new Set<string>();
  readonly #environment: string;
  readonly #orders: ActiveOrder[];
  // So that a step costs the same however many orders there are.
  readonly #byKey = new Map<string, ActiveOrder[]>();

  constructor(environment: string, version = "", orders: ActiveOrder[] = []) {
    this.version = version;
    this.#environment = environment;
    this.#orders = orders;
    for (const order of orders) {
      if (order.attribute) this.attributes.add(order.attribute);
      for (const key of order.kind === "pause" ? [EVERY_RUN] : (order.keys ?? [])) {
        this.#byKey.set(key, [...(this.#byKey.get(key) ?? []), order]);
      }
    }
  }

  updated(answer: Answer): KnownOrders {
    const outdated = new Set([...(answer.removed ?? []), ...answer.orders.map((order) => order.id)]);
    const kept = answer.since ? this.#orders.filter((order) => !outdated.has(order.id)) : [];
    const added = answer.orders
      .filter((order) => !order.environment || order.environment === this.#environment)
      .map((order) => ({ ...order, until: Date.now() + 1000 * (order.seconds_left ?? Infinity) }));
    return new KnownOrders(this.#environment, answer.version, [...kept, ...added]);
  }

  /** A pause covers every run. An order that names one of the keys comes before it. */
  covering(keys: string[]): Order | undefined {
    const matching = [...keys, EVERY_RUN].flatMap((key) => this.#byKey.get(key) ?? []);
    return matching.find((order) => order.until > Date.now());
  }
}
