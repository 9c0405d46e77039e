import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import type { Json } from "../json.js";
import { TIMED_OUT, within } from "../timers.js";
import { decodeEntry, type Entry, encodeEntry, type Ledger, lifetimeSeconds } from "./ledger.js";

const COMMAND_TIMEOUT_MS = 2000;
const UNCONFIRMED_LIFETIME_SECONDS = 10;
const WITHDRAW_INTERVAL_MS = 200;
const WITHDRAW_TIMEOUT_MS = 600_000;
const DELETE_IF_EQUAL = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

interface Client {
  isOpen: boolean;
  sendCommand(command: string[]): Promise<unknown>;
  destroy(): void;
}

/** A ledger that Node and Python workers can share. It needs Redis 7 or later, and never keeps the process alive. */
export class RedisLedger implements Ledger {
  readonly #url: string;
  readonly #prefix: string;
  readonly #unconfirmed: { name: string; entry: string; until: number }[] = [];
  #connection: { client: Client; ready: Promise<unknown> } | undefined;

  constructor(url: string, prefix = "loopwatch:call:") {
    if (!/^rediss?:\/\//.test(url)) throw new TypeError("The ledger's address must begin with redis:// or rediss://");
    this.#url = url;
    this.#prefix = prefix;
  }

  /**
   * Redis still runs a command after its client has given up, so a claim that got no answer may stand. Such a claim is
   * withdrawn. In case this process ends first, a claim also lapses soon until it is confirmed.
   */
  async claim(key: string): Promise<Entry | undefined> {
    const [name, own] = [this.#prefix + key, encodeEntry(false, randomUUID())];
    try {
      const earlier = await this.#send("SET", name, own, "NX", "GET", "EX", UNCONFIRMED_LIFETIME_SECONDS);
      if (earlier) return decodeEntry(earlier);
      if ((await this.#send("GETEX", name, "EX", lifetimeSeconds(key))) === own) return undefined;
      throw new Error("The claim lapsed before it was confirmed");
    } catch (error) {
      const waiting = this.#unconfirmed.push({ name, entry: own, until: Date.now() + WITHDRAW_TIMEOUT_MS });
      if (waiting === 1) void this.#withdrawUnconfirmed();
      throw error;
    }
  }

  async get(key: string): Promise<Entry | undefined> {
    return decodeEntry(await this.#send("GET", this.#prefix + key));
  }

  async finish(key: string, result: Json): Promise<void> {
    await this.#send("SET", this.#prefix + key, encodeEntry(true, result), "EX", lifetimeSeconds(key));
  }

  async release(key: string): Promise<void> {
    await this.#send("DEL", this.#prefix + key);
  }

  async #withdrawUnconfirmed(): Promise<void> {
    for (let claim = this.#unconfirmed[0]; claim; claim = this.#unconfirmed[0]) {
      try {
        if (Date.now() < claim.until) await this.#send("EVAL", DELETE_IF_EQUAL, 1, claim.name, claim.entry);
        this.#unconfirmed.shift();
      } catch {
        await sleep(WITHDRAW_INTERVAL_MS, undefined, { ref: false });
      }
    }
  }

  /** Never sends a command twice: a second delete could remove another worker's claim. */
  async #send(...command: (string | number)[]): Promise<string | null> {
    const { client, ready } = await this.#connect();
    const sent = ready.then(() => client.sendCommand(command.map(String)));
    const reply = await within(COMMAND_TIMEOUT_MS, sent);
    if (reply !== TIMED_OUT) return typeof reply === "string" ? reply : null;
    if (client.isOpen) client.destroy();
    throw new DOMException("Redis did not answer", "TimeoutError");
  }

  async #connect(): Promise<{ client: Client; ready: Promise<unknown> }> {
    const { createClient } = await import("@redis/client"); // it is slow to load, and most agents don't need it
    if (!this.#connection?.client.isOpen) {
      const socket = { reconnectStrategy: false, connectTimeout: COMMAND_TIMEOUT_MS } as const;
      const client = createClient({ url: this.#url, socket, RESP: 2 });
      client.on("error", () => {}); // the command that it breaks reports it
      client.unref();
      this.#connection = { client, ready: client.connect() };
    }
    return this.#connection;
  }
}
