// Plain OpenTelemetry. The exporter reads OTEL_EXPORTER_OTLP_ENDPOINT.
import { OpenTelemetry } from "@ai-sdk/otel";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-http";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { registerTelemetry } from "ai";

export const endpoint = (process.env.OTEL_EXPORTER_OTLP_ENDPOINT ||= "http://127.0.0.1:4318");

export const tracerProvider = new NodeTracerProvider({
  resource: resourceFromAttributes({ "service.name": process.env.OTEL_SERVICE_NAME || "typescript-support-agent" }),
  spanProcessors: [new BatchSpanProcessor(new OTLPTraceExporter())],
});

tracerProvider.register();
registerTelemetry(new OpenTelemetry());
