// The ledger keys that a call must claim before it runs. Those in a shared ledger are the Python guard's.

import { isRandomId } from "../call-ids.js";
import { Hasher } from "../hashing.js";
import { asJson, type Json, pythonRepr } from "../json.js";
import type { Run } from "../runs.js";
import { safely } from "../warnings.js";
import { type Ledger, MemoryLedger } from "./ledger.js";
import { type Field, subjectOf } from "./subjects.js";

// The Python guard names the format of a stored result by its class. This one is plain JSON.
const PLAIN_RESULTS = "(<class 'loopwatch.guard.attempt.ResultFormat'>, '')";

export interface Call {
  tool: string;
  input: unknown;
  id: string;
  run: Run;
}

export interface Claim {
  ledger: Ledger;
  key: string;
  /**
   * - `id`: a call id in one run or conversation, whose duplicates get its result
   * - `unshared_id`: a call id that any conversation may look up
   * - `write`: a `once` write with these arguments in this run
   * - `once`: a `once` write in any run
   */
  kind: "id" | "unshared_id" | "write" | "once";
  /** For `once`, the one call that may be told the result. */
  reader?: string;
  /** It only looks for an entry, or only leaves one. */
  only?: "reads" | "writes";
}

export class Claims {
  readonly #hasher = new Hasher();
  readonly #memory = new MemoryLedger();
  readonly #shared: Ledger | undefined;
  readonly #ofOnce: Ledger;
  readonly #once: Map<string, readonly Field[]>;

  constructor(once: Record<string, readonly Field[]>, ledger: Ledger | undefined) {
    this.#once = new Map(Object.entries(once));
    this.#shared = ledger;
    // In memory of their own, so that large results can't push these out.
    this.#ofOnce = ledger ?? new MemoryLedger();
    for (const [tool, fields] of this.#once) {
      const names = Array.isArray(fields) ? fields.filter((field) => typeof field !== "function") : [];
      if (!names.length || !names.every((name) => name && typeof name === "string")) {
        throw new TypeError(`once.${tool} must name the arguments that tell its calls apart, as ["orderId"]`);
      }
    }
  }

  /** Throws only for a `once` write whose arguments JSON can't hold, since it must not run unprotected. */
  of(call: Call): Claim[] {
    const [hasId, isOnce] = [isRandomId(call.id, call.tool), this.#once.has(call.tool)];
    if (!hasId && !isOnce) return [];
    const input = isOnce ? asJson(call.input) : safely("read a tool's arguments", () => asJson(call.input));
    if (input === undefined) return [];
    const hash = this.#hasher.hash(input);
    return [...(hasId ? this.#ofId(call, hash) : []), ...(isOnce ? this.#ofWrite(call, input, hash) : [])];
  }

  ofOnce(tool: string, input: Json): Claim | undefined {
    const fields = this.#once.get(tool);
    const subject = fields && subjectOf(tool, fields, input);
    return subject ? { ledger: this.#ofOnce, key: this.#key("once", subject), kind: "once" } : undefined;
  }

  #ofId({ tool, id, run }: Call, hash: string): Claim[] {
    const call = `${id} ${tool} ${hash}`;
    const claims: Claim[] = [{ ledger: this.#memory, key: this.#key("run", run.id, call), kind: "id" }];
    if (run.conversation) {
      const key = this.#key("conversation", run.conversation, "", call);
      claims.push({ ledger: this.#shared ?? this.#memory, key, kind: "id" });
    }
    // An id that the run's own model gave may be a cache's replay. Only one from a queue means the same request.
    const isFromQueue = !run.hasCalledModel;
    if (this.#shared && (isFromQueue || !run.conversation)) {
      const only = run.conversation ? "reads" : isFromQueue ? undefined : "writes";
      claims.push({ ledger: this.#shared, key: this.#hasher.digest(call), kind: "unshared_id", only });
    }
    return claims;
  }

  #ofWrite({ tool, run }: Call, input: Json, hash: string): Claim[] {
    const inRun: Claim = { ledger: this.#memory, key: this.#key("write", run.id, tool, hash), kind: "write" };
    const reader = run.conversation && this.#key("reader", run.conversation, `${hash} ${PLAIN_RESULTS}`);
    const once = this.ofOnce(tool, input);
    return once ? [inRun, { ...once, reader }] : [inRun];
  }

  #key(...parts: string[]): string {
    return `${parts[0]}:${this.#hasher.digest(`(${parts.map(pythonRepr).join(", ")})`)}`;
  }
}
