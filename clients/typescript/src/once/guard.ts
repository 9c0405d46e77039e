import { trace } from "@opentelemetry/api";
import type { Tool, ToolSet } from "ai";
import { asJson } from "../json.js";
import { RUN_STOPPED, RunStopped, stampCall, stopReason } from "../orders/obeying.js";
import { currentRun, Run } from "../runs.js";
import { attributesOf, kindOf, PREVENTED } from "../tracing/attributes.js";
import { inToolSpan } from "../tracing/tool-spans.js";
import { warnOnce } from "../warnings.js";
import { isRefusal, type Refusal, refusal } from "./answers.js";
import { Attempt, type Block, blockOf } from "./attempt.js";
import { Claims } from "./claims.js";
import type { Ledger } from "./ledger.js";
import type { Field } from "./subjects.js";

export interface GuardOptions {
  /** Writes that run once in 30 days for each value of these fields, as in `{ refund: ["orderId"] }`. */
  once?: Record<string, readonly Field[]>;
  /** Where executed calls are recorded. By default, in this process's memory. */
  ledger?: Ledger;
  /** Seconds to wait for another worker that is running the same call. By default 60. */
  wait?: number;
}

export interface CallOptions {
  /** The id that the model gave the call. Each id runs once. */
  toolCallId?: string;
  abortSignal?: AbortSignal;
}

/** Runs each call id once, and each `once` write once. One guard serves all of a process's runs. */
export class Guard {
  readonly #claims: Claims;
  readonly #onceTools: string[];
  readonly #waitSeconds: number;

  constructor({ once = {}, ledger, wait = 60 }: GuardOptions = {}) {
    this.#claims = new Claims(once, ledger);
    this.#onceTools = Object.keys(once);
    this.#waitSeconds = wait;
  }

  /** Guards and traces a plain function. It throws `RunStopped` once an order has ended the run. */
  tool<Input, Output>(
    name: string,
    execute: (input: Input, options: CallOptions) => Output | PromiseLike<Output>,
  ): (input: Input, options?: CallOptions) => Promise<Output | Refusal> {
    return async (input, options = {}) => {
      const run = currentRun() ?? new Run();
      const output = await inToolSpan({ tool: name, id: options.toolCallId ?? "", input, run }, () =>
        lastOf(this.#call(name, input, options, async () => execute(input, options), run)),
      );
      if (isRefusal(output) && output.loopwatch_guard === RUN_STOPPED) throw new RunStopped(output.message);
      return output as Output | Refusal;
    };
  }

  /** Guards copies of the AI SDK's tools. The output of a call that doesn't run may be a `Refusal`. */
  tools<Tools extends ToolSet>(tools: Tools): Tools {
    const unprotected = this.#onceTools.filter((name) => !tools[name]?.execute);
    if (unprotected.length) warnOnce(`\`once\` names ${unprotected.join(", ")}, which is not among these tools`);
    return Object.fromEntries(Object.entries(tools).map(([name, tool]) => [name, this.#guarded(name, tool)])) as Tools;
  }

  /** Lets a `once` write run again in a later run, as when you have found that it never went through. */
  async release(name: string, input: unknown): Promise<void> {
    const claim = this.#claims.ofOnce(name, asJson(input));
    if (!claim) throw new TypeError(`${name} is not in \`once\`, or one of its fields has no value`);
    await claim.ledger.release(claim.key);
  }

  #guarded(name: string, tool: Tool): Tool {
    const { execute, toModelOutput } = tool;
    if (!execute) return tool;
    // The AI SDK shows what an iterable yields as preliminary results, so only a generator may return one.
    const isGenerator = Object.prototype.toString.call(execute) === "[object AsyncGeneratorFunction]";
    const guarded: Tool = { ...tool };
    guarded.execute = (input, options) => {
      const outputs = this.#call(name, input, options, () => execute.call(tool, input, options), currentRun());
      return isGenerator ? outputs : lastOf(outputs);
    };
    if (toModelOutput) {
      guarded.toModelOutput = (call) =>
        isRefusal(call.output) ? { type: "json", value: call.output } : toModelOutput.call(tool, call);
    }
    return guarded;
  }

  /** Yields the tool's outputs, of which the last is its result, or else the answer in their place. */
  async *#call(tool: string, input: unknown, options: CallOptions, execute: () => unknown, run = new Run()) {
    const id = options.toolCallId ?? "";
    if (!run.hasCalledModel) run.takeOver(id, tool);
    const attempt = new Attempt(this.#claims.of({ tool, input, id, run }));
    const reason = await stopReason(run);
    const block = reason
      ? blockOf(refusal(RUN_STOPPED, reason))
      : await attempt.begin(this.#waitSeconds, options.abortSignal);
    markCall(run, block);
    yield* block ? [block.answer] : outputsOf(execute, attempt, options.abortSignal);
  }
}

function markCall(run: Run, block: Block | undefined): void {
  const span = trace.getActiveSpan();
  if (!span || kindOf(attributesOf(span)) !== "tool") return;
  stampCall(span, run);
  if (block) span.setAttribute(PREVENTED, block.reason);
}

async function* outputsOf(execute: () => unknown, attempt: Attempt, signal?: AbortSignal): AsyncGenerator<unknown> {
  try {
    const returned = execute();
    const isStreamed = typeof returned === "object" && returned !== null && Symbol.asyncIterator in returned;
    let result = isStreamed ? undefined : await returned;
    if (isStreamed) for await (result of returned as AsyncIterable<unknown>) yield result;
    await attempt.returned(result);
    if (!isStreamed) yield result;
  } catch (error) {
    if (!signal?.aborted) await attempt.threw(error);
    throw error;
  } finally {
    await attempt.cancelled(); // only a call that has not ended still holds claims
  }
}

async function lastOf(outputs: AsyncIterable<unknown>): Promise<unknown> {
  let last: unknown;
  for await (last of outputs);
  return last;
}
