// Whether a write that failed can still have taken effect.

import { firstCharacters, type Json } from "../json.js";
import { safely } from "../warnings.js";
import { isRefusal, quoteOf } from "./answers.js";
import { ERROR_START_LENGTH, isToolsOwnRefusal, isUnclear, saysDeclined, statusIn } from "./error-text.js";
import { reportsFailure } from "./failed-results.js";

/** `none`: it is known not to have happened, so it may run again. */
export type Effect = "none" | "unknown";

/** Throw this from a tool, with the reason, to say that it did nothing. */
export class ToolDeclined extends Error {
  override name = "ToolDeclined";
}

/** The fields in which Node and the common HTTP clients describe a failure. */
interface Failure extends Error {
  code?: unknown;
  syscall?: unknown;
  status?: unknown;
  statusCode?: unknown;
  response?: { status?: unknown; statusCode?: unknown; redirected?: unknown };
  errors?: unknown;
  attemptNumber?: unknown;
}

const MAX_CAUSES = 32; // they may form a cycle
const NEVER_SENT_CODE = /^(?:ECONNREFUSED|ENOTFOUND|EAI_AGAIN|UND_ERR_CONNECT_TIMEOUT)$/;
const NO_ANSWER = /timeout|ETIMEDOUT|abort|cancel|reset|EPIPE|UND_ERR_SOCKET|disconnect/i;
// A crash can come after the write as well as before, and what a parser couldn't read may be the reply.
const CRASH_NAME = /^(?:Type|Range|Reference|Syntax|URI)Error$|(?:Zod|Validation|Decode|Pars(?:e|er|ing))Error$/;

export function effectOfResult(result: Json): Effect | "done" {
  if (isRefusal(result)) return "unknown"; // a guard further in has refused a call that the tool made
  if (!reportsFailure(result)) return "done";
  return isToolsOwnRefusal(firstCharacters(quoteOf(result), ERROR_START_LENGTH)) ? "none" : "unknown";
}

export function effectOfError(error: unknown): Effect {
  const didNothing = safely("read a tool's error", () => {
    const failure = asFailure(error);
    const chain = [failure];
    for (const each of chain) if (chain.push(...causesOf(each)) > MAX_CAUSES) return false;
    return !chain.some(mayHaveActed) && wasDeclined(failure);
  });
  return didNothing ? "none" : "unknown";
}

/** A timeout or a lost connection anywhere among the causes counts, whatever was thrown because of it. */
function mayHaveActed(error: Failure): boolean {
  // An earlier attempt may have gone through, and a server redirects once it has done the work.
  if (Number(error.attemptNumber) > 1 || error.response?.redirected) return true;
  if (wasNeverSent(error)) return false;
  if (NO_ANSWER.test(`${error.name} ${error.constructor.name} ${error.code}`)) return true;
  const saysOnlyFetchFailed = error.message === "fetch failed" && causesOf(error).length > 0;
  return !saysOnlyFetchFailed && isUnclear(textOf(error), statusOf(error));
}

function wasDeclined(error: Failure): boolean {
  if (wasNeverSent(error)) return true;
  const [status, causes] = [statusOf(error), causesOf(error)];
  if (status) return saysDeclined("", status); // a status counts for more than words
  const isCrash = (each: Failure) => CRASH_NAME.test(each.name) && !causesOf(each).length;
  if (isCrash(error) || causes.some(isCrash)) return false;
  if (saysDeclined(textOf(error), 0) && !causes.some(statusOf)) return true;
  if (causes.length) return causes.every(wasDeclined);
  return error instanceof ToolDeclined && isToolsOwnRefusal(firstCharacters(error.message, ERROR_START_LENGTH));
}

function wasNeverSent({ code, syscall }: Failure): boolean {
  return syscall === "connect" || NEVER_SENT_CODE.test(String(code));
}

function causesOf({ errors, cause }: Failure): Failure[] {
  const causes = Array.isArray(errors) && errors.every((each) => each instanceof Error) ? errors : [];
  return [...causes, ...(cause ? [asFailure(cause)] : [])];
}

/** Anything can be thrown. */
function asFailure(thrown: unknown): Failure {
  if (thrown instanceof Error) return thrown;
  return typeof thrown === "string" ? new Error(thrown) : Object.assign(new Error(), thrown);
}

function statusOf(error: Failure): number {
  const given = [error.status, error.statusCode, error.response?.status, error.response?.statusCode];
  return given.find((code): code is number => typeof code === "number" && code >= 400) ?? statusIn(textOf(error));
}

/** The name of `ToolDeclined` is left out, so that only its reason counts. */
function textOf(error: Failure): string {
  return firstCharacters(
    `${error instanceof ToolDeclined ? "Error" : error.name}: ${error.message}`,
    ERROR_START_LENGTH,
  );
}
