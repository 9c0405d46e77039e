// What the shared vectors can't hold: Node's own errors, parallel calls, and the AI SDK's tools.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";
import { Guard, RedisLedger, withRun } from "../src/index.js";
import { isRefusal } from "../src/once/answers.js";
import { modelThatLooksUp, serve } from "./support.js";

const ORDER = { order: "A1" };
const once = { refund: ["order"] };
const reasonOf = (output: unknown) => (isRefusal(output) ? output.loopwatch_guard : output);

async function afterFailure(fail: () => unknown, abortSignal?: AbortSignal) {
  const guard = new Guard({ once });
  await assert.rejects(guard.tool("refund", fail)(ORDER, { abortSignal }));
  return reasonOf(await guard.tool("refund", () => "ran")(ORDER));
}

test("a write whose connection was refused runs again", async () => {
  const closed = await serve(() => {});
  closed.close();
  assert.equal(await afterFailure(() => fetch(closed.url)), "ran");
});

test("a write that may have arrived does not run again", async () => {
  const [dropping, silent] = [await serve((request) => request.socket.destroy()), await serve(() => {})];
  const garbled = await serve((_, response) => response.end("<html>"));
  const failures = [
    () => fetch(dropping.url),
    () => fetch(silent.url, { signal: AbortSignal.timeout(50) }),
    async () => (await fetch(garbled.url)).json(),
    () => z.object({ id: z.string() }).parse({}),
    () => JSON.parse("{}").refund.declined.reason,
    () => new Date("x").toISOString(), // a crash that says "Invalid"
    () => Promise.reject(Object.assign(new Error("declined"), { attemptNumber: 2 })),
    () => Promise.reject(undefined),
  ];
  for (const fail of failures) assert.equal(await afterFailure(fail), "outcome_unknown", String(fail));
  assert.equal(await afterFailure(() => Promise.reject(new Error("denied")), AbortSignal.abort()), "outcome_unknown");
});

test("parallel duplicates wait for the first, and each gets its own copy of the result", async () => {
  let executions = 0;
  const lookup = new Guard().tool("lookup", async () => sleep(30, { execution: ++executions }));
  const options = { toolCallId: randomUUID() };
  const [first, second] = await withRun({}, () => Promise.all([lookup(ORDER, options), lookup(ORDER, options)]));
  assert.deepEqual([first, second], [{ execution: 1 }, { execution: 1 }]);
  assert.notEqual(first, second);
});

test("a duplicate of a call that outlasts `wait` does not run", async () => {
  const refund = new Guard({ once, wait: 0.02 }).tool("refund", () => sleep(200, "ran"));
  assert.deepEqual((await Promise.all([refund(ORDER), refund(ORDER)])).map(reasonOf), ["ran", "outcome_unknown"]);
});

test("a function in a key keeps tenants apart", async () => {
  let tenant = "";
  const refund = new Guard({ once: { refund: ["order", () => tenant] } }).tool("refund", () => "ran");
  const outcomes = [];
  for (tenant of ["acme", "beta", "acme"]) outcomes.push(reasonOf(await refund(ORDER)));
  assert.deepEqual(outcomes, ["ran", "ran", "already_executed"]);
});

test("a result that JSON can't hold is returned, and its write still runs once", async () => {
  const circle: Record<string, unknown> = {};
  circle.self = circle;
  const refund = new Guard({ once }).tool("refund", () => circle);
  assert.equal(await refund(ORDER), circle);
  assert.equal(reasonOf(await refund(ORDER)), "already_executed");
});

test("while Redis is down, only once writes are refused", async () => {
  const closed = await serve(() => {});
  closed.close();
  const guard = new Guard({ once, ledger: new RedisLedger(closed.url.replace("http", "redis")) });
  const call = (name: string) => guard.tool(name, () => "ran")(ORDER, { toolCallId: randomUUID() });
  assert.deepEqual([reasonOf(await call("refund")), await call("lookup")], ["ledger_unavailable", "ran"]);
});

test("a `once` that names no argument is refused at once", () => {
  assert.throws(() => new Guard({ once: { refund: [() => "acme"] } }), /must name the arguments/);
});

test("a generator tool keeps its outputs, and a refusal bypasses toModelOutput", async () => {
  const lookup = tool({
    inputSchema: z.object({ order: z.string() }),
    async *execute() {
      yield { lines: ["working"] };
      yield { lines: ["found"] };
    },
    toModelOutput: ({ output }) => ({ type: "text", value: output.lines.join() }),
  });
  const tools = new Guard({ once: { lookup: ["order"] } }).tools({ lookup });
  const told = async () => {
    const model = modelThatLooksUp(ORDER);
    await generateText({ model, tools, prompt: "Go", stopWhen: stepCountIs(2) });
    return JSON.stringify(model.doGenerateCalls[1]?.prompt.at(-1));
  };
  assert.match(await told(), /"value":"found"/);
  assert.match(await told(), /"loopwatch_guard":"already_executed"/);
  const outputs = [];
  const options = { toolCallId: randomUUID(), messages: [], context: {} };
  const streamed = tools.lookup.execute?.({ order: "B2" }, options) as AsyncIterable<unknown>;
  for await (const output of streamed) outputs.push(output);
  assert.deepEqual(outputs, [{ lines: ["working"] }, { lines: ["found"] }]);
});
