// Requests to the Loopwatch server. They use node:http, because a request made with `fetch` keeps the process alive.

import http from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";
import { context, ROOT_CONTEXT } from "@opentelemetry/api";
import { suppressTracing } from "@opentelemetry/core";

// Node can't exit while a socket is connecting, even an unreferenced one.
const CONNECT_TIMEOUT_MS = 2000;

export interface Reply {
  status: number; // 0 when the server can't be reached
  body: string;
}

export class Server {
  readonly #address: string;
  readonly #headers: Record<string, string>;

  constructor(endpoint: string, ingestToken: string) {
    const url = new URL(endpoint);
    if (!/^https?:$/.test(url.protocol)) throw new TypeError("The endpoint must begin with http:// or https://");
    this.#address = url.href.replace(/\/(?:v1\/traces\/?)?$/, "");
    this.#headers = {
      "content-type": "application/json",
      ...(ingestToken && { authorization: `Bearer ${ingestToken}` }),
    };
  }

  /** A GET, or a POST if it has a body. It never rejects. */
  async request(path: string, timeoutMs: number, body?: Uint8Array): Promise<Reply> {
    try {
      const response = await context.with(suppressTracing(ROOT_CONTEXT), () => this.#send(path, timeoutMs, body));
      return { status: response.statusCode ?? 0, body: await text(response) };
    } catch {
      return { status: 0, body: "" };
    }
  }

  #send(path: string, timeoutMs: number, body?: Uint8Array): Promise<http.IncomingMessage> {
    const client = this.#address.startsWith("https:") ? https : http;
    const options = { method: body ? "POST" : "GET", headers: this.#headers, signal: AbortSignal.timeout(timeoutMs) };
    return new Promise((resolve, reject) => {
      const request = client.request(this.#address + path, options, resolve).on("error", reject);
      request.on("socket", (socket) => {
        socket.unref();
        if (socket.connecting) setTimeout(() => socket.connecting && request.destroy(), CONNECT_TIMEOUT_MS).unref();
      });
      request.end(body);
    });
  }
}
