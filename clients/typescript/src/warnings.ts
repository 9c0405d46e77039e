// How the package reports its own trouble without troubling the agent.

const MAX_REMEMBERED = 1000;
const given = new Set<string>();

export function warnOnce(message: string): void {
  if (given.has(message) || given.size >= MAX_REMEMBERED) return;
  given.add(message);
  process.emitWarning(message, "LoopwatchWarning");
}

/** Names only the kind of error, since its message may hold content or a password. */
export function warnOfError(task: string, error: unknown): void {
  warnOnce(`Loopwatch could not ${task} (${error instanceof Error ? error.name : typeof error})`);
}

/** Returns undefined if `action` throws. */
export function safely<T>(task: string, action: () => T): T | undefined {
  try {
    return action();
  } catch (error) {
    warnOfError(task, error);
    return undefined;
  }
}
