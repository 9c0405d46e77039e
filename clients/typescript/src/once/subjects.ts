// `once`: which writes are the same across runs and workers, by the arguments that the user has chosen.

import { asJson, canonicalJson, isObject, type Json, type JsonObject, pythonRepr, sortedEntries } from "../json.js";
import { warnOnce } from "../warnings.js";

/** An argument's name or dotted path, or a function that gives, say, the tenant. */
export type Field = string | (() => unknown);

// What Python's `strip` removes, which is not quite what `trim` does.
// biome-ignore lint/suspicious/noControlCharactersInRegex: Python counts these as white space
const OUTER_SPACE = /^[\p{White_Space}\x1c-\x1f]+|(?<![\p{White_Space}\x1c-\x1f])[\p{White_Space}\x1c-\x1f]+$/gu;

/** The values that identify the write. Undefined if a field is empty, since all such calls would count as one. */
export function subjectOf(tool: string, fields: readonly Field[], input: Json): string | undefined {
  const named: JsonObject = {};
  const computed: Json[] = [];
  for (const field of fields) {
    const value = asText(typeof field === "string" ? argumentAt(field, input, tool) : resultOf(field));
    if (value === null || Object.keys(value).length === 0) {
      const name = typeof field === "string" ? field : field.name || "its function";
      warnOnce(`\`once\` found no value for ${name} in a call of ${tool}, so it may run again in other runs`);
      return undefined;
    }
    if (typeof field === "string") named[field] = value;
    else computed.push(value);
  }
  const pairs = sortedEntries(named).map((pair) => `(${pair.map(pythonRepr).join(", ")})`);
  return `(${pythonRepr(tool)}, [${pairs.join(", ")}], ${pythonRepr(computed)})`;
}

function argumentAt(field: string, input: Json, tool: string): Json {
  let value = input;
  for (const name of isObject(input) && Object.hasOwn(input, field) ? [field] : field.split(".")) {
    if (!isObject(value)) return null;
    if (!Object.hasOwn(value, name)) {
      warnOnce(`\`once\` found no ${field} in a call of ${tool}, so it goes by all the call's arguments`);
      return input;
    }
    value = value[name] ?? null;
  }
  return value;
}

function resultOf(field: () => unknown): Json {
  try {
    return asJson(field());
  } catch {
    return null;
  }
}

/** A model may send one id as 17, 17.0 or "17". */
function asText(value: Json): Json {
  if (Array.isArray(value)) return value.map(asText);
  if (isObject(value)) return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, asText(item)]));
  if (typeof value === "string") return value.replace(OUTER_SPACE, "");
  return value === null ? null : canonicalJson(value);
}
