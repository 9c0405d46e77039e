// Joins the application's tracer provider, or makes one.

import { type Attributes, ProxyTracerProvider, type TracerProvider, trace } from "@opentelemetry/api";
import { defaultResource, detectResources, envDetector } from "@opentelemetry/resources";
import { AlwaysOnSampler, NodeTracerProvider, type SpanProcessor } from "@opentelemetry/sdk-trace-node";
import { warnOnce } from "../warnings.js";

// Version 2 of the SDK has no public way to add a processor to a provider that exists.
interface SdkProvider extends TracerProvider {
  getDelegate?: () => SdkProvider;
  _resource?: { attributes: Attributes };
  _activeSpanProcessor?: { _spanProcessors?: SpanProcessor[] };
}

const NO_PROVIDER = new ProxyTracerProvider().getDelegate().constructor.name;

export function globalProvider(): { resource: Attributes; add: (processor: SpanProcessor) => void } {
  if (registeredProvider().constructor.name === NO_PROVIDER) registerOwnProvider();
  const provider = registeredProvider();
  const processors = provider._activeSpanProcessor?._spanProcessors;
  if (!processors) warnOnce("Loopwatch gets no spans: your tracer provider is not from OpenTelemetry's SDK 2");
  return { resource: provider._resource?.attributes ?? {}, add: (processor) => processors?.push(processor) };
}

function registeredProvider(): SdkProvider {
  const proxy: SdkProvider = trace.getTracerProvider();
  return proxy.getDelegate?.() ?? proxy;
}

function registerOwnProvider(): void {
  new NodeTracerProvider({
    resource: defaultResource().merge(detectResources({ detectors: [envDetector] })),
    // By default, a caller's "not sampled" would hide a run's loops and cost.
    ...(!process.env.OTEL_TRACES_SAMPLER && { sampler: new AlwaysOnSampler() }),
  }).register();
}
