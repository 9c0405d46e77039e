const UUID = /[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}/i;
const WORDS_AND_COUNTER = /^[A-Za-z]?[a-z]*(?:[A-Z][a-z]+)*\d*$/;
// Ollama draws eight letters and digits, and xAI eight digits.
const SHORT_RANDOM = /^call_(?!.*(?:tool|func|call|test))[a-z0-9]{8}$/;
const LONG_TOKEN = 20; // no counter or word is this long
const PADDING = "00000";

/** Whether the provider drew the id at random. One that it counts, such as `call_0`, comes again for other calls. */
export function isRandomId(callId: string, tool = ""): boolean {
  const id = tool.length > 3 ? callId.replaceAll(tool, " ") : callId;
  if (SHORT_RANDOM.test(id) && !id.includes(PADDING)) return true;
  if (UUID.test(id) && !id.includes(PADDING.repeat(2))) return true;
  return (id.match(/[A-Za-z0-9]{8,}/g) ?? []).some((token) =>
    token.length >= LONG_TOKEN
      ? !token.includes(PADDING.repeat(2)) && new Set(token).size > 4
      : !token.includes(PADDING) && !WORDS_AND_COUNTER.test(token),
  );
}
