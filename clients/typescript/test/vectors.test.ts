// The test vectors that this package shares with the Python guard: see tests/product/test_guard_vectors.py.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { isRandomId } from "../src/call-ids.js";
import { Hasher, orderKey, Seal } from "../src/hashing.js";
import { Guard, ToolDeclined, withRun } from "../src/index.js";
import type { Json, JsonObject } from "../src/json.js";
import { MemoryLedger } from "../src/once/ledger.js";
import { currentRun } from "../src/runs.js";

type Thrown = { message: string; declines?: boolean; status?: number; cause?: Thrown };
type Ending = { returns?: Json; throws?: Thrown };
type Call = Ending & { tool?: string; input: Json; id?: string };
type Outcome = "ran" | { refused?: string; with?: JsonObject };
type Run = {
  conversation?: string;
  has_called_model?: boolean;
  releases?: Json;
  calls: (Call & { outcome: Outcome })[];
};
type Scenario = { name: string; once?: Record<string, string[]>; ledger?: string; hash_key?: string };
type Hashed = Record<"token" | "hash_key" | "attribute" | "subject" | "sealed_hash", string>;

const vectors: {
  refusals: Record<string, JsonObject>;
  scenarios: (Scenario & { runs: Run[]; keys: string[] })[];
  endings: [Ending, string][];
  random_ids: Record<string, boolean>;
  hashes: (Hashed & { input: Json; order_keys: string[] })[];
} = JSON.parse(readFileSync("test/vectors.json", "utf8"));

class WatchedLedger extends MemoryLedger {
  readonly claimed = new Set<string>();
  isDown = false;

  override async claim(key: string) {
    if (this.isDown) throw new Error("down");
    this.claimed.add(key);
    return super.claim(key);
  }
}

function errorOf({ message, declines, status, cause }: Thrown): Error {
  return Object.assign(new (declines ? ToolDeclined : Error)(message), { status, cause: cause && errorOf(cause) });
}

async function outcomeOf(guard: Guard, { tool = "refund", input, id, returns = "done", throws }: Call) {
  let ran = false;
  const guarded = guard.tool(tool, () => {
    ran = true;
    if (throws) throw errorOf(throws);
    return returns;
  });
  const answer = await guarded(input, { toolCallId: id }).catch((error) => error);
  return ran ? "ran" : answer;
}

function expected(outcome: Outcome) {
  return outcome !== "ran" && outcome.refused ? { ...vectors.refusals[outcome.refused], ...outcome.with } : outcome;
}

for (const scenario of vectors.scenarios) {
  test(scenario.name, async () => {
    process.env.LOOPWATCH_HASH_KEY = scenario.hash_key ?? "";
    const ledger = Object.assign(new WatchedLedger(), { isDown: scenario.ledger === "down" });
    const guard = new Guard({ once: scenario.once, ledger: scenario.ledger === "none" ? undefined : ledger });
    for (const run of scenario.runs) {
      await withRun({ conversation: run.conversation }, async () => {
        Object.assign(currentRun() ?? {}, { hasCalledModel: Boolean(run.has_called_model) });
        if (run.releases) await guard.release("refund", run.releases);
        for (const call of run.calls) assert.deepEqual(await outcomeOf(guard, call), expected(call.outcome));
      });
    }
    assert.deepEqual([...ledger.claimed].sort(), scenario.keys);
  });
}

for (const [ending, then] of vectors.endings) {
  test(`after a once write ${JSON.stringify(ending)}, the next: ${then}`, async () => {
    const [guard, call] = [new Guard({ once: { refund: ["order"] } }), { input: { order: "A1" } }];
    assert.equal(await outcomeOf(guard, { ...call, ...ending }), "ran");
    assert.deepEqual(await outcomeOf(guard, call), vectors.refusals[then] ?? then);
  });
}

test("call ids and hashes", () => {
  for (const [id, isRandom] of Object.entries(vectors.random_ids)) {
    assert.equal(isRandomId(id, "lookup2Orders"), isRandom, id);
  }
  for (const each of vectors.hashes) {
    const [seal, key] = [new Seal(each.token), orderKey(each.attribute, each.subject)];
    assert.deepEqual([key, seal.digest(key)], each.order_keys);
    assert.equal(seal.hash(new Hasher(each.hash_key).hash(each.input)), each.sealed_hash);
  }
});
