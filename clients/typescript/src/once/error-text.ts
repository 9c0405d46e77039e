// What the words of an error say about a write. The patterns follow guard/failures.py and extract/unclear_errors.py,
// and the shared test vectors hold the two languages together.

export const ERROR_START_LENGTH = 400; // the kind of an error shows in its first words

/** Joins the pieces into one pattern, for any case. */
export function pattern(...pieces: RegExp[]): RegExp {
  return new RegExp(pieces.map((piece) => piece.source).join("|"), "i");
}

const STATUS =
  /(?:^\W{0,3}|\b(?:http|status|code|error|exception)\w{0,12}\W{1,4})([45]\d\d)\b|\b([45]\d\d) (?:client|server) error/im;
const NO_REPLY = pattern(
  /timed?[ _-]?out|deadline[ _-]?(?:was )?exceeded|ETIMEDOUT|ECONNRESET|socket hang ?up|\bno (?:response|reply)\b/,
  /(?:did ?n[o']t|never) (?:respond|reply|answer)|connection[ _-]?(?:was )?(?:reset|aborted|closed|lost|broken|dropped)/,
  /(?:server|remote)[ _-]?disconnected|closed (?:the )?connection|incomplete ?read|\bRead ?Error|unexpected EOF/,
  // Node's own words. `fetch` says no more than that it failed, even after the request was sent.
  /other side closed|operation was aborted|^\W*(?:\w*error\W+)*(?:fetch failed|terminated)\W*$/,
);
const REPLY = "(?:response|reply|answer|result|output)";
const UNREADABLE = `(?:${
  pattern(
    /pars(?:e|ing)|decod(?:e|ing)|read(?:ing)?|deseriali[sz]\w+|unmarshal\w*|invalid|malformed|unreadable/,
    /unpars\w+|unexpected|empty|truncated|incomplete|garbled/,
  ).source
})`;
const BAD_REPLY = pattern(
  new RegExp(`\\b${UNREADABLE}\\W(?:\\w{1,20}\\W){0,3}${REPLY}`),
  new RegExp(`${REPLY}\\W{0,2}(?:\\w{1,20}\\W){0,4}(?:${UNREADABLE}|not (?:valid )?JSON|validation)`),
  /JSON ?Decode|Expecting value|Unexpected (?:token|end of)|(?:invalid|not valid) JSON/,
);
const ABOUT_REQUEST = /argument|\bargs\b|param|(?<!JSON )input|request body|payload/i;
const NEVER_SENT = pattern(
  /\bconnect(?:ing)? to\b|\bto connect\b|\bconnect[ _]?(?:timeout|error)|refused|ENOTFOUND|getaddrinfo|\bDNS\b/,
  /handshake|pool[ _-]?timeout|\block\b|acquir|approval|rate.?limit|rolled back/,
  /\b(?:not|nothing was|never) (?:sent|executed|charged|applied|created)/,
);
const CONNECT_CALL = /\bconnect(?::| timed| call| E[A-Z])/;
const ADDRESS = /\bhost=\S+|\/\S+|\b[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63})+\b/g;
const DECLINE = pattern(
  /declin|denied|reject|insufficient|not enough|forbidden|unauthori[sz]ed|not (?:allowed|permitted|eligible)/,
  /not ?f(?:ou|i)nd|no such|not a valid tool|invalid|input validation|validation errors? for \w*arg/,
);
const RELAYED = /error (?:executing|calling|invoking|running) tool/i; // by an MCP server
const CRASH = pattern(
  /\b(?:Key|Index|Type|Attribute)Error|object (?:is not|has no)|index out of range|indices must|unsupported operand/,
  /invalid literal|could not convert|codec can't|while decompressing|(?<!input )validation errors? for (?!\w*arg)/,
  /\b(?:missing|no|not found)\b[^.]{0,40}\b(?:response|reply|JSON)\b/,
  /\b(?:response|reply)\b[^.:]{0,20}\b(?:missing|has no|lacks)\b/,
  /\b(?:Reference|Range|Syntax)Error|cannot (?:read|set|destructure) propert|is not (?:a function|defined|iterable)/,
);
// One piece of what a catch-all says.
const FILLER = new RegExp(
  pattern(
    /'\w+'|\W|(?:failed to|unable to|could not)(?: (?!because|since)\w+){1,5}/,
    /(?:\w+ ){0,2}(?:failed(?! to)|(?:service|API) (?:is )?(?:temporarily )?unavailable)/,
    /\b(?:an?|the|tool|error|exception|occurred|while|running|unknown|unexpected|internal|server|something)\b/,
    /\b(?:went|wrong|please|try|again|status|message|success|ok|false|none|later)\b/,
  ).source,
  "giy",
);

/** The HTTP status that it names, or 0. */
export function statusIn(text: string): number {
  const found = STATUS.exec(text);
  return Number(found?.[1] ?? found?.[2] ?? 0);
}

/** Whether the work may have been done in spite of the error, as after a timeout. */
export function isUnclear(text: string, status: number): boolean {
  if (status) return status === 504 || status === 524;
  if (saysNeverSent(text)) return false;
  if (NO_REPLY.test(text)) return !/invalid|validation|must be/i.test(text); // a parameter may be named timeout
  return BAD_REPLY.test(text) && !ABOUT_REQUEST.test(text);
}

/** A 500 can follow the work. 408 and 499 tell of a timeout, and 409 may answer a copy of a request in progress. */
export function saysDeclined(text: string, status: number): boolean {
  if (status) return (status < 500 && ![408, 409, 499].includes(status)) || status === 501 || status === 503;
  return !CRASH.test(text) && (saysNeverSent(text) || DECLINE.test(withoutAddresses(text)));
}

/** An error that the tool chose to give, with a reason, means that nothing happened. */
export function isToolsOwnRefusal(text: string): boolean {
  const status = statusIn(text);
  return !isUnclear(text, status) && ((!status && givesReason(text)) || saysDeclined(text, status));
}

function givesReason(text: string): boolean {
  const words = text.replace(/[\p{L}\p{N}]/gu, (letter) => (letter > "z" ? "x" : letter)); // `\w` is ASCII only
  return !(RELAYED.test(text) || CRASH.test(text) || words.replace(FILLER, "") === "" || /:\W*$/.test(words));
}

function saysNeverSent(text: string): boolean {
  const words = withoutAddresses(text);
  return NEVER_SENT.test(words) || CONNECT_CALL.test(words);
}

/** The words of a host or a path, such as `dns.example.com/lock`, say nothing of what went wrong. */
function withoutAddresses(text: string): string {
  return text.replace(ADDRESS, " ");
}
