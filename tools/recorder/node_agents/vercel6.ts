// AI SDK 6 traces when a call asks for it, in its own `ai.*` attributes.
import { play } from "./vercel.ts";

await play([], { experimental_telemetry: { isEnabled: true, functionId: "support" } });
