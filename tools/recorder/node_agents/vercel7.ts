// AI SDK 7 traces through a separate package, in the GenAI conventions.
import { OpenTelemetry } from "@ai-sdk/otel";
import { registerTelemetry } from "ai";
import { play } from "./vercel.ts";

registerTelemetry(new OpenTelemetry());

await play(["registerTelemetry(new OpenTelemetry())"], { telemetry: { functionId: "support" } });
