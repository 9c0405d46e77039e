// What the model is told in place of a call that doesn't run. The words are those of the Python guard.

import { firstCharacters, isObject, type Json, spacedJson } from "../json.js";

const MAX_QUOTE_LENGTH = 2000;

export type Refusal = {
  loopwatch_guard: string;
  executed: false;
  retryable: boolean;
  message: string;
  first_result?: string;
};

export function refusal(reason: string, message: string): Refusal {
  return { loopwatch_guard: reason, executed: false, retryable: false, message };
}

export function isRefusal(value: unknown): value is Refusal {
  return isObject(value) && typeof value.loopwatch_guard === "string";
}

export function quoteOf(result: Json): string {
  const text = typeof result === "string" ? result : spacedJson(result);
  const start = firstCharacters(text, MAX_QUOTE_LENGTH);
  return start === text ? text : `${start}… (cut)`;
}

export function repeatedWrite(firstResult: Json): Refusal {
  const message =
    "Not run: this exact call already ran, and first_result is what it returned then. " +
    "Use that result, and don't repeat the call.";
  return { ...refusal("duplicate_write", message), first_result: quoteOf(firstResult) };
}

export const OUTCOME_UNKNOWN = refusal(
  "outcome_unknown",
  "Not run: this call was already started and has not reported how it ended, so it may have taken effect. " +
    "Check its effect before you ask for it again.",
);
export const ALREADY_EXECUTED = refusal(
  "already_executed",
  "Not run: a call with this id was already executed, and its result can't be shown here. " +
    "Check its effect, and make a new call if it is still needed.",
);
export const ONCE_EXECUTED = refusal(
  "already_executed",
  "Not run: this may be run only once, and it already was, perhaps in another run or with other details. " +
    "That result can't be shown here. Don't ask for it again: look up what came of it, or tell the user.",
);
export const ONCE_UNKNOWN = refusal(
  "outcome_unknown",
  "Not run: this may be done only once, and an earlier attempt may have taken effect. " +
    "Don't ask for it again: look up whether it did, and tell the user.",
);
export const LEDGER_DOWN = refusal(
  "ledger_unavailable",
  "Not run: this may be done only once, and the record of whether it was can't be reached. " +
    "Tell the user that it has to be tried again later.",
);
