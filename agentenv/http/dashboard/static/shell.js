// A shell on a terminal in a guest, by envd's process service.

import { Failure, send } from "./api.js";

const COMMAND = "command -v bash >/dev/null && exec bash -il; exec sh -il";
const ENVIRONMENT = { TERM: "xterm-256color", LANG: "C.UTF-8" };
const UNSENT_CHARACTERS_MAX = 1 << 20; // A guest can provoke replies faster than they can be sent.
const HEADER_BYTES = 5;
const END_OF_STREAM = 2;

export class Shell {
  hasEnded = false;
  #sandboxId;
  #token;
  #signal;
  #process = null;
  #offset = 0; // How much of its output has been shown.
  #unsent = "";
  #isSending = false;

  /** The shell is killed at `signal`, or when the page closes. */
  constructor(sandboxId, token, signal) {
    [this.#sandboxId, this.#token, this.#signal] = [sandboxId, token, signal];
    const kill = () => this.#tell("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
    signal.addEventListener("abort", kill);
    window.addEventListener("pagehide", kill, { signal });
  }

  /** Start it, or carry on from where the last stream broke. Resolves to how it ended. */
  async follow(size, show) {
    const start = { process: { cmd: "/bin/sh", args: ["-c", COMMAND], envs: ENVIRONMENT }, pty: { size } };
    const messages = this.#process
      ? this.#stream("Connect", { process: this.#process }, { "X-Agentenv-Offset": this.#offset })
      : this.#stream("Start", start);
    for await (const { event, offset } of messages) {
      if (event.start) {
        this.#process = { pid: event.start.pid };
        this.#flush();
      }
      if (event.data) await show(Uint8Array.from(atob(Object.values(event.data)[0]), (each) => each.charCodeAt(0)));
      this.#offset = offset ?? this.#offset;
      if (event.end) {
        this.hasEnded = true;
        return `The shell has ended: ${event.end.status}.`;
      }
    }
    throw new Failure("the connection broke", 0);
  }

  type(text) {
    if (this.#unsent.length < UNSENT_CHARACTERS_MAX) this.#unsent += text;
    this.#flush();
  }

  resize(size) {
    this.#tell("Update", { pty: { size } });
  }

  /** One request at a time, or keys could overtake each other. */
  async #flush() {
    if (this.#isSending || !this.#process) return;
    this.#isSending = true;
    while (this.#unsent) {
      const data = new TextEncoder().encode(this.#unsent);
      this.#unsent = "";
      await this.#tell("SendInput", { input: { pty: btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join("")) } });
    }
    this.#isSending = false;
  }

  /** Whatever makes this fail also ends the stream, which reports it. */
  async #tell(method, message, options) {
    if (!this.#process || this.hasEnded) return;
    const body = JSON.stringify({ process: this.#process, ...message });
    await this.#post(method, { "Content-Type": "application/json" }, { body, ...options }).catch(() => {});
  }

  #post(method, headers, options) {
    const path = `envd/${this.#sandboxId}/process.Process/${method}`;
    return send(path, { method: "POST", headers: { ...headers, "X-Access-Token": this.#token }, ...options });
  }

  async *#stream(method, message, headers) {
    const json = new TextEncoder().encode(JSON.stringify(message));
    const header = new DataView(new ArrayBuffer(HEADER_BYTES));
    header.setUint32(1, json.length);
    const options = { body: new Blob([header, json]), signal: this.#signal };
    const response = await this.#post(method, { ...headers, "Content-Type": "application/connect+json" }, options);
    for await (const [flag, body] of frames(response.body.getReader())) {
      if (flag !== END_OF_STREAM) yield body;
      else if (body.error) {
        this.hasEnded = body.error.code === "not_found";
        throw new Failure(body.error.message, 0);
      }
    }
  }
}

async function* frames(reader) {
  let buffer = new Uint8Array();
  for (let piece; (piece = (await reader.read()).value); ) {
    const joined = new Uint8Array(buffer.length + piece.length);
    joined.set(buffer);
    joined.set(piece, buffer.length);
    buffer = joined;
    while (buffer.length >= HEADER_BYTES) {
      const end = HEADER_BYTES + new DataView(buffer.buffer, buffer.byteOffset).getUint32(1);
      if (buffer.length < end) break;
      yield [buffer[0], JSON.parse(new TextDecoder().decode(buffer.subarray(HEADER_BYTES, end)))];
      buffer = buffer.subarray(end);
    }
  }
}
