// Sends spans in the background. The SDK's exporter is not used: its retries keep a process alive while the server is
// down, and it would pass on the keys in OTEL_EXPORTER_OTLP_HEADERS, which may be another backend's.

import { JsonTraceSerializer } from "@opentelemetry/otlp-transformer";
import type { ReadableSpan } from "@opentelemetry/sdk-trace-node";
import type { Server } from "../server.js";
import { within } from "../timers.js";
import { safely, warnOnce } from "../warnings.js";

const SEND_INTERVAL_MS = 200;
const RETRY_INTERVAL_MS = 1000;
const FLUSH_TIMEOUT_MS = 2000;
const REQUEST_TIMEOUT_MS = 10_000;
const MAX_BATCH_SPANS = 32;
const MAX_BACKLOG_BYTES = 64 * 2 ** 20;
const RETRIED_STATUSES = [0, 408, 429, 502, 503, 504];

export class Sender {
  readonly #server: Server;
  readonly #batch: ReadableSpan[] = [];
  readonly #backlog: Uint8Array[] = [];
  #backlogBytes = 0;
  #timer: NodeJS.Timeout | undefined;
  #sending: Promise<void> | undefined;
  #hasNewSpans = false;

  constructor(server: Server) {
    this.#server = server;
    // A flush is followed by another `beforeExit`, so only new spans may start one.
    process.on("beforeExit", () => {
      if (this.#hasNewSpans) void this.flush();
      this.#hasNewSpans = false;
    });
  }

  add(span: ReadableSpan): void {
    this.#hasNewSpans = true;
    if (this.#batch.push(span) >= MAX_BATCH_SPANS) this.#closeBatch();
    this.#sendAfter(SEND_INTERVAL_MS);
  }

  async flush(): Promise<void> {
    await within(FLUSH_TIMEOUT_MS, this.#send());
  }

  #sendAfter(ms: number): void {
    this.#timer ??= setTimeout(() => {
      this.#timer = undefined;
      void this.#send();
    }, ms).unref();
  }

  #closeBatch(): void {
    const spans = this.#batch.splice(0);
    const body = spans.length > 0 && safely("encode spans", () => JsonTraceSerializer.serializeRequest(spans));
    if (!body) return;
    if (this.#backlogBytes + body.length > MAX_BACKLOG_BYTES) {
      warnOnce("Loopwatch is dropping spans, because 64 MB of them are waiting to be sent");
      return;
    }
    this.#backlog.push(body);
    this.#backlogBytes += body.length;
  }

  #send(): Promise<void> {
    this.#closeBatch();
    if (this.#backlog.length) this.#sending ??= this.#sendBacklog();
    return this.#sending ?? Promise.resolve();
  }

  async #sendBacklog(): Promise<void> {
    for (let body = this.#backlog[0]; body; body = this.#backlog[0]) {
      const { status } = await this.#server.request("/v1/traces", REQUEST_TIMEOUT_MS, body);
      if (status < 200 || status >= 300) warnOnce(`Loopwatch could not send spans: ${problemOf(status)}`);
      if (RETRIED_STATUSES.includes(status)) {
        this.#sendAfter(RETRY_INTERVAL_MS);
        break;
      }
      this.#backlog.shift();
      this.#backlogBytes -= body.length;
    }
    this.#sending = undefined;
  }
}

function problemOf(status: number): string {
  if (status === 0) return "the server can't be reached; check LOOPWATCH_ENDPOINT";
  return `HTTP ${status}${status === 401 || status === 403 ? "; check LOOPWATCH_INGEST_TOKEN" : ""}`;
}
