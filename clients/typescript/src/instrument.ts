import { hostname } from "node:os";
import { OpenTelemetry } from "@ai-sdk/otel";
import { trace } from "@opentelemetry/api";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { registerTelemetry, type Telemetry } from "ai";
import { connection } from "./connection.js";
import { Hasher, Seal } from "./hashing.js";
import { Listener } from "./orders/listener.js";
import { Server } from "./server.js";
import { label } from "./tracing/attributes.js";
import { withoutContent } from "./tracing/content-off.js";
import { withPrivateContent } from "./tracing/private-content.js";
import { Processor } from "./tracing/processor.js";
import { globalProvider } from "./tracing/provider.js";
import { Sender } from "./tracing/sender.js";
import { safely } from "./warnings.js";

export interface InstrumentOptions {
  /** By default `OTEL_SERVICE_NAME`, or your tracer provider's. */
  serviceName?: string;
  /** By default `LOOPWATCH_ENDPOINT`, or `http://localhost:4318`. */
  endpoint?: string;
  /** False sends no prompts, replies, arguments, results or error text. By default `LOOPWATCH_CONTENT`, or true. */
  content?: boolean;
}

/** Sends this process's spans to Loopwatch. Call it after any OpenTelemetry set-up of your own. It never throws. */
export function instrument(options: InstrumentOptions = {}): void {
  connection.current ??= safely("set up tracing; check its endpoint", () => connect(options));
}

/** Sends the spans that are waiting, for at most two seconds. Await it before `process.exit()`. */
export async function flush(): Promise<void> {
  await connection.current?.sender.flush();
}

function connect({ serviceName, endpoint, content = isContentOn() }: InstrumentOptions) {
  const token = process.env.LOOPWATCH_INGEST_TOKEN?.trim() ?? "";
  const server = new Server(endpoint || process.env.LOOPWATCH_ENDPOINT?.trim() || "http://localhost:4318", token);
  const provider = globalProvider();
  const resource = {
    "host.name": hostname(),
    "process.pid": process.pid,
    ...provider.resource,
    "service.name": label(serviceName || process.env.OTEL_SERVICE_NAME || provider.resource["service.name"]),
    "telemetry.sdk.language": "nodejs",
  };
  const [sender, seal] = [new Sender(server), new Seal(token)];
  const filter = content ? undefined : withoutContent(new Hasher(), seal);
  provider.add(new Processor(sender, resourceFromAttributes(resource), filter));
  if (!isAiSdkTraced()) traceAiSdk();
  return { listener: new Listener(server, resource), sender, seal, resource };
}

/** A misspelt value counts as off, which is the safer mistake. */
function isContentOn(): boolean {
  return /^(?:|1|true|yes|on)$/i.test(process.env.LOOPWATCH_CONTENT?.trim() ?? "");
}

/** By name, because the application may have another copy of the class. */
function isAiSdkTraced(): boolean {
  const registered = globalThis.AI_SDK_TELEMETRY_INTEGRATIONS ?? [];
  return registered.some((integration) => integration.constructor.name === OpenTelemetry.name);
}

function traceAiSdk(): void {
  const integration = new OpenTelemetry({ tracer: withPrivateContent(trace.getTracer("gen_ai")) });
  registerTelemetry(integration as unknown as Telemetry); // its types come from the one release of `ai` that it pins
}
