// A stand-in for the server, and a model that follows a script.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingHttpHeaders, type RequestListener, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { MockLanguageModelV4 } from "ai/test";
import { connection } from "../src/connection.js";
import type { Order } from "../src/orders/known-orders.js";

export async function serve(listener: RequestListener) {
  const server = createServer(listener).on("connection", (socket) => socket.unref());
  await once(server.listen(0, "127.0.0.1"), "listening");
  return { url: `http://127.0.0.1:${(server.unref().address() as AddressInfo).port}`, close: () => server.close() };
}

export async function eventually(probe: () => unknown): Promise<void> {
  for (const deadline = Date.now() + 20_000; !probe(); await sleep(10)) {
    if (Date.now() > deadline) throw new Error("it never happened");
  }
}

export class FakeLoopwatch {
  url = "";
  /** The bodies of the exports that it accepted. */
  received = "";
  headers: IncomingHttpHeaders = {};
  exportStatus = 200;
  #answer = { version: "0", orders: [] as Order[] };
  #waiting: ServerResponse[] = [];

  async start(): Promise<this> {
    const { url } = await serve(async (request, response) => {
      this.headers = request.headers;
      if (request.method === "POST") {
        const body = await text(request);
        if (this.exportStatus === 200) this.received += body;
        response.writeHead(this.exportStatus).end();
      } else if (request.url?.includes(`known=${this.#answer.version}&`)) this.#waiting.push(response);
      else response.end(JSON.stringify(this.#answer));
    });
    return Object.assign(this, { url });
  }

  /** Replaces the orders, and waits for this process to hear of it. */
  async give(...orders: Order[]): Promise<void> {
    this.#answer = { version: randomUUID(), orders };
    for (const response of this.#waiting.splice(0)) response.end(JSON.stringify(this.#answer));
    await connection.current?.listener.start();
    await eventually(() => connection.current?.listener.orders.version === this.#answer.version);
  }
}

/** Asks for `lookup` once with this input, and then answers. */
export function modelThatLooksUp(input: object, toolCallId: string = randomUUID()) {
  return new MockLanguageModelV4({
    doGenerate: async ({ prompt }) => ({
      content: [
        prompt.at(-1)?.role === "tool"
          ? { type: "text", text: "the reply" }
          : { type: "tool-call", toolCallId, toolName: "lookup", input: JSON.stringify(input) },
      ],
      finishReason: { unified: prompt.at(-1)?.role === "tool" ? "stop" : "tool-calls", raw: undefined },
      usage: {
        inputTokens: { total: 7, noCache: 7, cacheRead: 0, cacheWrite: 0 },
        outputTokens: { total: 1, text: 1, reasoning: 0 },
      },
      warnings: [],
    }),
  });
}
