// AI SDK 6 traces when a call asks for it, in its own `ai.*` attributes.
import { play } from "./scenario.ts";

await play([], { experimental_telemetry: { isEnabled: true, functionId: "support" } });
