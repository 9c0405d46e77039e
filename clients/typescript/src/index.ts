export { flush, type InstrumentOptions, instrument } from "./instrument.js";
export type { Refusal } from "./once/answers.js";
export { ToolDeclined } from "./once/failures.js";
export { type CallOptions, Guard, type GuardOptions } from "./once/guard.js";
export { RedisLedger } from "./once/redis-ledger.js";
export { guardMiddleware } from "./orders/middleware.js";
export { RunStopped } from "./orders/obeying.js";
export { type RunOptions, withRun } from "./runs.js";
