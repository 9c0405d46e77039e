// Tracing and orders in an application that has a tracer provider of its own.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";
import { trace } from "@opentelemetry/api";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from "@opentelemetry/sdk-trace-node";
import { generateText, Output, stepCountIs, tool, wrapLanguageModel } from "ai";
import { z } from "zod";
import { orderKey, Seal } from "../src/hashing.js";
import { flush, Guard, guardMiddleware, instrument, RunStopped, withRun } from "../src/index.js";
import { KnownOrders, type Order } from "../src/orders/known-orders.js";
import { eventually, FakeLoopwatch, modelThatLooksUp } from "./support.js";

const PAUSE: Order = { id: "p", kind: "pause", reason: "this service is paused" };
const PAUSED = "Stopped by Loopwatch: this service is paused.";
const [server, theirs] = [await new FakeLoopwatch().start(), new InMemorySpanExporter()];
new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": "their-name", "deployment.environment.name": "prod" }),
  spanProcessors: [new SimpleSpanProcessor(theirs)],
}).register();
Object.assign(process.env, { LOOPWATCH_INGEST_TOKEN: "token", OTEL_EXPORTER_OTLP_HEADERS: "x-their-key=secret" });
instrument({ endpoint: server.url });
instrument({ endpoint: server.url });

const tools = { lookup: tool({ inputSchema: z.object({ who: z.string() }), execute: () => "the result" }) };
const guarded = () => wrapLanguageModel({ model: modelThatLooksUp({ who: "ada" }), middleware: guardMiddleware() });
const ask = async () =>
  (await generateText({ model: guarded(), tools, prompt: "the question", stopWhen: stepCountIs(2) })).text;

test("Loopwatch gets content and labels within a second, and the application's exporter gets neither", async () => {
  await withRun({ user: 42, conversation: "chat-7" }, ask);
  const ended = Date.now();
  await eventually(() => server.received.includes("invoke_agent"));
  assert.ok(Date.now() - ended < 1000);
  const exported = JSON.stringify(theirs.getFinishedSpans().map((span) => span.attributes));
  for (const text of ["the question", "the result", "the reply", "chat-7"]) {
    assert.deepEqual([server.received.includes(text), exported.includes(text)], [true, false], text);
  }
  assert.equal(exported.match(/"chat"/g)?.length, 2);
  assert.match(server.received, /their-name/);
  assert.deepEqual([server.headers.authorization, server.headers["x-their-key"]], ["Bearer token", undefined]);
});

test("spans wait while the server is unavailable", async () => {
  server.exportStatus = 503;
  trace.getTracer("app").startSpan("sent late").end();
  await flush();
  assert.doesNotMatch(server.received, /sent late/);
  server.exportStatus = 200;
  await eventually(() => server.received.includes("sent late"));
});

test("a call that can't answer in text throws RunStopped", async () => {
  await server.give(PAUSE);
  const stopped = new RunStopped(PAUSED);
  const output = Output.object({ schema: z.object({}) });
  await assert.rejects(generateText({ model: guarded(), prompt: "Go", output }), stopped);
  await assert.rejects(generateText({ model: guarded(), prompt: "Go", tools, toolChoice: "required" }), stopped);
  await assert.rejects(new Guard().tool("lookup", () => assert.fail("it ran"))({}), stopped);
});

test("a pause is obeyed with the AI SDK's telemetry off", async () => {
  await server.give(PAUSE);
  assert.equal((await generateText({ model: guarded(), prompt: "Go", telemetry: { isEnabled: false } })).text, PAUSED);
});

test("an order for another environment, or one that has expired, is ignored", async () => {
  await server.give({ ...PAUSE, environment: "staging" }, { ...PAUSE, id: "old", seconds_left: -1 });
  assert.equal(await ask(), "the reply");
  await server.give({ ...PAUSE, environment: "prod" });
  assert.equal(await ask(), PAUSED);
});

test("a budget's sealed key refuses its user and no other", async () => {
  const keys = [new Seal("token").digest(orderKey("user", "42"))];
  await server.give({ id: "b", kind: "budget", reason: "over", attribute: "user", keys });
  const answers = await Promise.all([withRun({ user: 42 }, ask), withRun({ user: 43 }, ask), ask()]);
  assert.deepEqual(answers, ["Stopped by Loopwatch: over.", "the reply", "the reply"]);
});

test("a stop follows a call id to the worker that takes it over, but not to a model that replays it", async () => {
  const toolCallId = randomUUID();
  await server.give({ id: "s", kind: "stop", reason: "looping", keys: [orderKey("call", toolCallId)] });
  await assert.rejects(new Guard().tool("lookup", () => "ran")({}, { toolCallId }), RunStopped);
  const model = wrapLanguageModel({
    model: modelThatLooksUp({ who: "bob" }, toolCallId),
    middleware: guardMiddleware(),
  });
  const replayed = await generateText({
    model,
    tools: new Guard().tools(tools),
    prompt: "Go",
    stopWhen: stepCountIs(2),
  });
  assert.equal(replayed.text, "the reply");
});

test("an answer with only the changes keeps the other orders", () => {
  const stop = (id: string): Order => ({ id, kind: "stop", reason: "", keys: [id] });
  const first = new KnownOrders("").updated({ version: "1", orders: [stop("a"), stop("b")] });
  const second = first.updated({ version: "2", since: "1", orders: [stop("c")], removed: ["a"] });
  assert.deepEqual(
    ["a", "b", "c"].map((key) => second.covering([key])?.id),
    [undefined, "b", "c"],
  );
});
