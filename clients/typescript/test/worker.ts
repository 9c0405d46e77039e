// The worker that tests/product/test_typescript.py runs, with the package installed from its tarball.
// It reads one job a line, and prints what came of each of the job's runs. With the argument `bare`, it uses no guard.

import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { createOpenAI } from "@ai-sdk/openai";
import { type Attributes, trace } from "@opentelemetry/api";
import { generateText, type ModelMessage, stepCountIs, streamText, tool, wrapLanguageModel } from "ai";
import { Guard, guardMiddleware, instrument, RedisLedger, type RunOptions, RunStopped, withRun } from "loopwatch";
import { z } from "zod";

interface Task extends RunOptions {
  /** The scripted model's address. */
  url?: string;
  style?: "generate" | "stream" | "step_by_step" | "plain_loop" | "plain_poll";
  toolMs?: number;
  /** Its tool returns only when the job's other runs have ended. */
  outlasts?: boolean;
  /** Calls the plain function `refund` instead of a model. */
  refund?: { order: string; id?: string };
}

const MAX_STEPS = 50;
const isBare = process.argv[2] === "bare";
if (!isBare) instrument();
const ledger = process.env.REDIS_URL ? new RedisLedger(process.env.REDIS_URL) : undefined;
const guard = new Guard({ once: { refund: ["order"], lookup_orders: ["customer"] }, ledger });
const agentGuard = ledger ? guard : new Guard();

class Agent {
  readonly requests: unknown[] = [];
  readonly executedAt: number[] = [];

  constructor(
    readonly task: Task,
    readonly others?: Promise<unknown>,
  ) {}

  async run() {
    const answer = await withRun(this.task, () => this.#answer());
    return { answer, requests: this.requests, executedAt: this.executedAt, endedAt: Date.now() };
  }

  async #execute<T>(result: T): Promise<T> {
    await Promise.all([sleep(this.task.toolMs ?? 0), this.others]);
    this.executedAt.push(Date.now());
    return result;
  }

  async #answer(): Promise<unknown> {
    const { style, refund } = this.task;
    if (refund) {
      const guarded = guard.tool("refund", () => this.#execute({ refunded: refund.order }));
      return guarded({ order: refund.order }, { toolCallId: refund.id });
    }
    if (style === "plain_loop" || style === "plain_poll") return this.#callPlainTool(style === "plain_poll");
    const settings = this.#settings();
    if (style === "stream") return streamText({ ...settings, stopWhen: stepCountIs(MAX_STEPS) }).text;
    if (style !== "step_by_step") return (await generateText({ ...settings, stopWhen: stepCountIs(MAX_STEPS) })).text;
    for (;;) {
      const step = await generateText(settings);
      if (!step.toolCalls.length) return step.text;
      settings.messages.push(...step.responseMessages);
    }
  }

  async #callPlainTool(makesProgress: boolean): Promise<string> {
    const read = guard.tool("read_page", () =>
      this.#execute(makesProgress ? `page ${this.executedAt.length}` : "empty"),
    );
    try {
      for (let step = 0; step < (makesProgress ? 5 : MAX_STEPS); step++)
        await read({ at: "next" }, { toolCallId: randomUUID() });
      return "Done.";
    } catch (error) {
      if (error instanceof RunStopped) return error.message;
      throw error;
    }
  }

  #settings() {
    const recording: typeof fetch = (address, request) => {
      this.requests.push([address, request?.headers, request?.body]);
      return fetch(address, request);
    };
    const model = createOpenAI({ baseURL: this.task.url, apiKey: "none", fetch: recording }).chat("gpt-4o-mini");
    const tools = {
      lookup_orders: tool({
        inputSchema: z.object({ customer: z.string(), limit: z.number() }),
        execute: ({ customer }) => this.#execute({ customer, orders: [] }),
      }),
    };
    const messages: ModelMessage[] = [{ role: "user", content: "Where is my order?" }];
    if (isBare) return { model, tools, messages };
    return {
      model: wrapLanguageModel({ model, middleware: guardMiddleware() }),
      tools: agentGuard.tools(tools),
      messages,
    };
  }
}

function runAll(tasks: Task[]) {
  const first = tasks.map((task) => (task.outlasts ? undefined : new Agent(task).run()));
  return Promise.all(tasks.map((task, index) => first[index] ?? new Agent(task, Promise.all(first)).run()));
}

console.log("ready");
for await (const line of createInterface({ input: process.stdin })) {
  const { tasks, root }: { tasks: Task[]; root: Attributes | null } = JSON.parse(line);
  const results = await (root
    ? trace
        .getTracer("app")
        .startActiveSpan("job", { attributes: root }, (span) => runAll(tasks).finally(() => span.end()))
    : runAll(tasks));
  console.log(JSON.stringify(results));
}
