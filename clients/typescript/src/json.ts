// JSON values, and the ways in which the Python guard spells them. Shared ledger keys are hashes of these spellings.

export type Json = null | boolean | number | string | Json[] | JsonObject;
export type JsonObject = { [key: string]: Json };

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Throws for a value that holds itself. */
export function asJson(value: unknown): Json {
  return JSON.parse(JSON.stringify(value, withoutLoss) ?? "null");
}

/** Plain JSON writes every Map and Set as `{}`, which would make different calls equal. */
function withoutLoss(_key: string, value: unknown): unknown {
  if (value instanceof Map || value instanceof Set) return [...value];
  return typeof value === "bigint" ? String(value) : value;
}

/** Python sorts by code point, as UTF-8 does. JavaScript's own order differs for emoji. */
export function sortedEntries(object: JsonObject): [string, Json][] {
  return Object.entries(object).sort(([one], [other]) => Buffer.compare(Buffer.from(one), Buffer.from(other)));
}

export function canonicalJson(value: Json): string {
  if (Array.isArray(value)) return `[${value.map(canonicalJson).join(",")}]`;
  if (isObject(value)) {
    const fields = sortedEntries(value).map(([key, item]) => `${JSON.stringify(key)}:${canonicalJson(item)}`);
    return `{${fields.join(",")}}`;
  }
  if (typeof value !== "number") return JSON.stringify(value);
  const [digits = "", power] = String(value).split("e+");
  if (!power) return digits.toUpperCase();
  const [whole, fraction = ""] = digits.split(".");
  return whole + fraction.padEnd(Number(power), "0");
}

/** As Python's `json.dumps` writes it. */
export function spacedJson(value: Json): string {
  return JSON.stringify(value, null, 1).replace(/(,?)\n */g, (_, comma) => (comma ? ", " : ""));
}

const ESCAPES: Record<string, string> = { "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t", " ": " " };

/** As Python's `repr` writes text, None, and lists and sorted dicts of them. */
export function pythonRepr(value: Json): string {
  if (Array.isArray(value)) return `[${value.map(pythonRepr).join(", ")}]`;
  if (isObject(value)) {
    const fields = sortedEntries(value).map(([key, item]) => `${pythonRepr(key)}: ${pythonRepr(item)}`);
    return `{${fields.join(", ")}}`;
  }
  if (value === null) return "None";
  const text = String(value).replace(/[\\\p{C}\p{Z}]/gu, (character) => ESCAPES[character] ?? hexEscape(character));
  return text.includes("'") && !text.includes('"') ? `"${text}"` : `'${text.replaceAll("'", "\\'")}'`;
}

function hexEscape(character: string): string {
  const hex = (character.codePointAt(0) ?? 0).toString(16);
  if (hex.length <= 2) return `\\x${hex.padStart(2, "0")}`;
  return hex.length <= 4 ? `\\u${hex.padStart(4, "0")}` : `\\U${hex.padStart(8, "0")}`;
}

/** Cuts by code point, as Python and the server do. */
export function firstCharacters(text: string, count: number): string {
  return text.length <= count ? text : [...text.slice(0, 2 * count)].slice(0, count).join("");
}

export function parsedIfJson(text: string): Json {
  try {
    return /^\s*[{["]/.test(text) ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}
