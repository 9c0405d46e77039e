// Ledgers: which calls have been executed, and what they returned.

import { LRUCache } from "lru-cache";
import type { Json } from "../json.js";

const DAY_SECONDS = 24 * 3600;
const MAX_MEMORY_BYTES = 32 * 2 ** 20;
const BYTES_PER_ENTRY = 200; // besides its text

/** One execution of a call. Python workers read these too, and fail on any further field. */
export interface Entry {
  started: number; // Unix seconds
  done: boolean;
  result: Json;
}

export interface Ledger {
  /** Returns the entry that was already there. With none, the caller now owns the call. */
  claim(key: string): Promise<Entry | undefined>;
  get(key: string): Promise<Entry | undefined>;
  finish(key: string, result: Json): Promise<void>;
  /** Lets the call run again. */
  release(key: string): Promise<void>;
}

export function lifetimeSeconds(key: string): number {
  return key.startsWith("once") ? 30 * DAY_SECONDS : DAY_SECONDS;
}

export function encodeEntry(done: boolean, result: Json): string {
  return JSON.stringify({ started: Date.now() / 1000, done, result } satisfies Entry);
}

export function decodeEntry(stored: string | null | undefined): Entry | undefined {
  return stored ? JSON.parse(stored) : undefined;
}

/** A ledger for one process. It forgets the entries that were used longest ago. */
export class MemoryLedger implements Ledger {
  readonly #entries = new LRUCache<string, string>({
    maxSize: MAX_MEMORY_BYTES,
    sizeCalculation: (entry) => entry.length + BYTES_PER_ENTRY,
  });

  async claim(key: string): Promise<Entry | undefined> {
    const earlier = decodeEntry(this.#entries.get(key));
    if (!earlier) this.#set(key, encodeEntry(false, null));
    return earlier;
  }

  async get(key: string): Promise<Entry | undefined> {
    return decodeEntry(this.#entries.get(key));
  }

  async finish(key: string, result: Json): Promise<void> {
    this.#set(key, encodeEntry(true, result));
  }

  async release(key: string): Promise<void> {
    this.#entries.delete(key);
  }

  #set(key: string, entry: string): void {
    this.#entries.set(key, entry, { ttl: 1000 * lifetimeSeconds(key) });
  }
}
