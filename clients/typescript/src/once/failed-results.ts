// Whether a value that a tool returned reports a failure. It follows extract/outcomes.py in the collector.

import { isObject, type Json, type JsonObject, parsedIfJson } from "../json.js";
import { pattern } from "./error-text.js";

const ERROR_TEXT = pattern(
  /^\s*(?:tool |validation )?error(?: ?[:!-]| \d|$| (?:executing|calling|invoking|running|parsing|in|while|from|code)\b)/,
  /^\s*(?:[\w.]{0,60}(?:Error|Exception)[:(]|an error occurred|traceback \(most recent|failed to\b|request failed\b)/,
  /^\s*(?:unknown tool\b|\S{1,100} is not a valid tool|HTTP(?:\/[\d.]+)? [45]\d\d\b|\d+ validation errors?\b)/,
);
const ERROR_FIELDS = new Set(
  "error message code status type reason detail details hint retryable success ok data result tool attempt timestamp request_id".split(
    " ",
  ),
);
const WAIT_STATE = pattern(
  /^(?:status[_ ])?(?:pending|queued|(?:still[_ -]?)?running|in[_ -]?(?:progress|queue)|processing|waiting)$/,
  /^(?:status[_ ])?(?:provisioning|starting|creating|building|deploying|initiali[sz]ing|not[_ -]?ready)$/,
);
const MAX_STATE_DEPTH = 2;

export function reportsFailure(result: Json): boolean {
  const value = parsed(result);
  if (isObject(value) && (value.isError === true || value.is_error === true)) return true;
  const inner = parsed(unwrapped(value));
  if (typeof inner === "string") return ERROR_TEXT.test(inner);
  return isObject(inner) && hasErrorFields(inner) && !isUnderWay(inner, 0);
}

function parsed(value: Json): Json {
  return typeof value === "string" ? parsedIfJson(value) : value;
}

/** MCP wraps a result in text blocks, and some tools in `{ result }`. */
function unwrapped(value: Json): Json {
  const inner = isObject(value) && Object.keys(value).length === 1 ? (value.result ?? value) : value;
  const blocks = isObject(inner) ? inner.content : inner;
  const isText = (block: Json): block is JsonObject => isObject(block) && block.type === "text";
  return Array.isArray(blocks) && blocks.length && blocks.every(isText)
    ? blocks.map(({ text }) => text).join("\n")
    : inner;
}

function hasErrorFields(value: JsonObject): boolean {
  const keys = Object.keys(value);
  const status = value.statusCode ?? value.status_code ?? value.status;
  return (
    // With an id it is a stored record of an error, and reading it succeeded.
    (isFilled(value.error) && keys.filter((key) => !ERROR_FIELDS.has(key)).length <= 1 && !("id" in value)) ||
    (Array.isArray(value.errors) &&
      isFilled(value.errors) &&
      keys.every((key) => key === "errors" || key === "data") &&
      !isFilled(value.data)) ||
    value.success === false ||
    value.ok === false ||
    // With more fields it is more likely a record, such as a payment, that was read and says "failed".
    status === "error" ||
    (typeof status === "string" && /^(?:error|failed|failure)$/i.test(status) && keys.length <= 2) ||
    (typeof status === "number" && status >= 400 && status < 600)
  );
}

function isFilled(value: Json | undefined): boolean {
  return value && typeof value === "object" ? Object.keys(value).length > 0 : Boolean(value);
}

/** `{ ok: false, status: "pending" }` is work that has begun. */
function isUnderWay(value: JsonObject, depth: number): boolean {
  return Object.entries(value).some(([key, item]) => {
    if (item === false) return /^(?:is)?_*(?:done|ready|finished|completed?)$/i.test(key);
    if (typeof item === "string") return /(?:status|state|phase)$/i.test(key) && WAIT_STATE.test(item);
    return isObject(item) && depth < MAX_STATE_DEPTH && isUnderWay(item, depth + 1);
  });
}
