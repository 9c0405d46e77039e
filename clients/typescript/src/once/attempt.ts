// Takes one call's claims before it runs, and completes or releases them afterwards.

import { setTimeout as sleep } from "node:timers/promises";
import { asJson, isObject, type Json } from "../json.js";
import { safely, warnOfError } from "../warnings.js";
import * as answers from "./answers.js";
import type { Claim } from "./claims.js";
import { type Effect, effectOfError, effectOfResult } from "./failures.js";
import type { Entry } from "./ledger.js";

const POLL_INTERVAL_MS = 20;
const MAX_STORED_LENGTH = 2 * 2 ** 20;
const IN_DOUBT = { loopwatch_guard: "in_doubt" }; // stored in place of a result

/** What a call gets instead of running: a refusal, or the earlier result of its id. */
export interface Block {
  reason: string;
  answer: Json;
}

export function blockOf(refusal: answers.Refusal): Block {
  return { reason: refusal.loopwatch_guard, answer: { ...refusal } };
}

export class Attempt {
  readonly #wanted: Claim[];
  #held: Claim[] = [];
  #unconfirmed: Claim[] = []; // these may be another worker's, so they are never released

  constructor(wanted: Claim[]) {
    this.#wanted = wanted;
  }

  /** Returns nothing if the tool may run. While another worker is running the call, this waits for it. */
  async begin(waitSeconds: number, signal?: AbortSignal): Promise<Block | undefined> {
    for (;;) {
      const taken = await this.#take();
      if (!taken) return undefined;
      const { claim, entry } = taken;
      if (!entry || entry.done || Date.now() / 1000 - entry.started >= waitSeconds) {
        return this.#answerInstead(entry ? blockBy(claim, entry) : blockOf(answers.LEDGER_DOWN));
      }
      await this.#release("none");
      await sleep(POLL_INTERVAL_MS, undefined, { signal });
    }
  }

  async returned(output: unknown): Promise<void> {
    const result = safely("store a tool's result", () => asJson(output));
    const effect = result === undefined ? "done" : effectOfResult(result);
    await (effect === "done" ? this.#store(result) : this.#release(effect));
  }

  async threw(error: unknown): Promise<void> {
    await this.#release(effectOfError(error));
  }

  /** Cancelled half-way, the tool may or may not have acted, as after a crash. */
  async cancelled(): Promise<void> {
    await this.#settle((claim) => (claim.kind === "write" ? undefined : IN_DOUBT));
  }

  /** Returns the first claim that blocks the call. It has no entry if its ledger is down. */
  async #take(): Promise<{ claim: Claim; entry?: Entry } | undefined> {
    for (const claim of this.#wanted) {
      const writes = claim.only !== "reads";
      try {
        const entry = await (writes ? claim.ledger.claim(claim.key) : claim.ledger.get(claim.key));
        if (entry && claim.only !== "writes") return { claim, entry };
        if (!entry && writes) this.#held.push(claim);
      } catch (error) {
        const isOnce = claim.kind === "once";
        warnOfError(`reach its ledger, so ${isOnce ? "a `once` write is refused" : "a duplicate may run"}`, error);
        if (isOnce) return { claim };
        if (writes) this.#unconfirmed.push(claim);
      }
    }
    return undefined;
  }

  /** The answer is also stored under the call's id, for a worker that replays that id. */
  async #answerInstead(block: Block): Promise<Block> {
    if (block.reason === "duplicate") await this.#store(block.answer);
    else if (block.reason !== "duplicate_write") await this.#release("none");
    else await this.#settle((claim) => (claim.kind.endsWith("id") ? storedFor(claim, block.answer) : undefined));
    return block;
  }

  #store(result: Json | undefined): Promise<void> {
    this.#held.push(...this.#unconfirmed);
    return this.#settle((claim) => storedFor(claim, result));
  }

  #release(effect: Effect): Promise<void> {
    return this.#settle((claim) => (claim.kind === "once" && effect === "unknown" ? IN_DOUBT : undefined));
  }

  /** Finishes each held claim with what `outcome` gives, or releases it if that is undefined. */
  async #settle(outcome: (claim: Claim) => Json | undefined): Promise<void> {
    this.#unconfirmed = [];
    for (const claim of this.#held.splice(0).reverse()) {
      try {
        const stored = outcome(claim);
        await (stored === undefined ? claim.ledger.release(claim.key) : claim.ledger.finish(claim.key, stored));
      } catch (error) {
        warnOfError("record a call in its ledger", error);
      }
    }
  }
}

/** `result` is undefined if JSON can't hold it. */
function storedFor({ kind, reader }: Claim, result: Json | undefined): Json {
  if (kind === "once") return reader && result !== undefined ? { [reader]: answers.quoteOf(result) } : {};
  if (kind === "write") return result === undefined ? answers.ONCE_EXECUTED : answers.quoteOf(result);
  const isShared = kind === "id" && result !== undefined && JSON.stringify(result).length <= MAX_STORED_LENGTH;
  return isShared ? result : answers.ALREADY_EXECUTED;
}

function blockBy({ kind, reader }: Claim, { done, result }: Entry): Block {
  if (!done || (answers.isRefusal(result) && result.loopwatch_guard === IN_DOUBT.loopwatch_guard)) {
    return blockOf(kind === "once" ? answers.ONCE_UNKNOWN : answers.OUTCOME_UNKNOWN);
  }
  if (kind === "unshared_id") return blockOf(answers.ALREADY_EXECUTED);
  if (answers.isRefusal(result)) return blockOf(result);
  if (kind === "id") return { reason: "duplicate", answer: result };
  const first = kind === "write" ? result : reader && isObject(result) ? result[reader] : undefined;
  return blockOf(first === undefined ? answers.ONCE_EXECUTED : answers.repeatedWrite(first));
}
