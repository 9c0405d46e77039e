// The server's hashes: see identity/hashing.py, identity/sealing.py and model/orders.py in the collector.

import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { blake2b } from "@noble/hashes/blake2.js";
import { canonicalJson, type Json } from "./json.js";

const PLAIN = "v1:";

function blake(text: string, length: number, { key, purpose }: { key?: Uint8Array; purpose?: string }): Buffer {
  const personalization = purpose ? Buffer.from(purpose.padEnd(16, "\0")) : undefined;
  return Buffer.from(blake2b(Buffer.from(text), { dkLen: length, key, personalization }));
}

/** How an order names a run, a call or a budget's subject. */
export function orderKey(kind: string, value: string): string {
  return blake(`${kind}\0${value}`, 10, { purpose: "loopwatch order" }).toString("hex");
}

export class Hasher {
  readonly #key: Uint8Array | undefined;
  readonly #scheme: string;

  constructor(secret = process.env.LOOPWATCH_HASH_KEY) {
    this.#key = secret ? blake(secret, 64, {}) : undefined;
    this.#scheme = secret ? `v1-${this.digest("key id").slice(0, 6)}:` : PLAIN;
  }

  digest(text: string): string {
    return blake(text, 16, { key: this.#key }).toString("hex");
  }

  hash(value: Json): string {
    return this.#scheme + this.digest(canonicalJson(value));
  }
}

/** Hashes a plain hash again under a secret, so that a short value can't be found by trying candidates. */
export class Seal {
  readonly #ingestToken: string;
  #key: Uint8Array | undefined;

  constructor(ingestToken: string) {
    this.#ingestToken = ingestToken;
  }

  digest(text: string): string {
    this.#key ??= blake(this.#ingestToken || hostSecret(), 64, { purpose: "loopwatch seal" });
    return blake(text, 16, { key: this.#key }).toString("hex");
  }

  hash(plain: string): string {
    return plain.startsWith(PLAIN) ? `v1s-${this.digest("key id").slice(0, 6)}:${this.digest(plain)}` : plain;
  }
}

/** A server with no ingest token is on this host, and has left its secret in the user's state folder. */
function hostSecret(): string {
  const folders: Partial<Record<NodeJS.Platform, string>> = {
    darwin: join(homedir(), "Library/Application Support"),
    win32: join(process.env.LOCALAPPDATA ?? "", "loopwatch"),
  };
  const folder = folders[process.platform] ?? (process.env.XDG_STATE_HOME || join(homedir(), ".local/state"));
  const random = randomBytes(32).toString("hex");
  try {
    return readFileSync(join(folder, "loopwatch/hash-secret"), "utf8").trim() || random;
  } catch {
    return random;
  }
}
