// Whole processes: what leaves them, and that they end whatever the server does.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { promisify } from "node:util";
import { FakeLoopwatch, serve } from "./support.js";

const AGENT = `
import { trace } from "@opentelemetry/api";
import { generateText, stepCountIs, tool, wrapLanguageModel } from "ai";
import { z } from "zod";
import { Guard, guardMiddleware, instrument, withRun } from "./dist/src/index.js";
import { modelThatLooksUp } from "./dist/test/support.js";

instrument();
const span = trace.getTracer("app").startSpan("PRIVATE name", { attributes: { question: "PRIVATE" } });
span.addEvent("PRIVATE event").setStatus({ code: 2, message: "PRIVATE status" }).end();
await new Guard().tool("plain", () => Promise.reject(new Error("PRIVATE")))({ who: "PRIVATE" }).catch(() => {});
const { text } = await withRun({ user: "user-7" }, () => generateText({
  model: wrapLanguageModel({ model: modelThatLooksUp({ who: "PRIVATE" }), middleware: guardMiddleware() }),
  tools: { lookup: tool({ description: "PRIVATE", inputSchema: z.object({ who: z.string() }), execute: () => "PRIVATE" }) },
  instructions: "PRIVATE",
  prompt: "PRIVATE",
  stopWhen: stepCountIs(2),
}));
const answered = Date.now();
process.on("exit", () => console.log(JSON.stringify({ text, exitMs: Date.now() - answered })));
`;

async function runAgent(endpoint: string, variables = {}): Promise<{ text: string; exitMs: number; stderr: string }> {
  const options = { env: { LOOPWATCH_ENDPOINT: endpoint, ...variables }, timeout: 30_000 };
  const { stdout, stderr } = await promisify(execFile)(process.execPath, ["--input-type=module", "-e", AGENT], options);
  return { ...JSON.parse(stdout), stderr };
}

test("the last spans are sent at exit, and the open poll does not hold the process", async () => {
  const server = await new FakeLoopwatch().start();
  const { text, exitMs, stderr } = await runAgent(server.url);
  assert.deepEqual([text, stderr], ["the reply", ""]);
  assert.match(server.received, /invoke_agent.*the reply/);
  assert.ok(exitMs < 1500, `${exitMs} ms`);
});

test("with content off, only names, ids, counts and hashes leave", async () => {
  const server = await new FakeLoopwatch().start();
  await runAgent(server.url, { LOOPWATCH_CONTENT: "false", OTEL_RESOURCE_ATTRIBUTES: "note=PRIVATE" });
  assert.doesNotMatch(server.received, /PRIVATE|the reply/);
  for (const kept of [/user-7/, /execute_tool lookup/, /input_tokens/, /"v1s-/]) assert.match(server.received, kept);
});

const closed = await serve(() => {});
closed.close();
const BROKEN_ENDPOINTS = {
  "is down": closed.url,
  "never answers": (await serve(() => {})).url,
  "answers nonsense": (await serve((_, response) => response.end('{"version": "1", "orders": [null]}'))).url,
  "has no valid address": "not an address",
};
for (const [fault, endpoint] of Object.entries(BROKEN_ENDPOINTS)) {
  test(`the agent answers and exits when the server ${fault}`, async () => {
    const { text, exitMs } = await runAgent(endpoint);
    assert.equal(text, "the reply");
    assert.ok(exitMs < 4000, `${exitMs} ms`);
  });
}
