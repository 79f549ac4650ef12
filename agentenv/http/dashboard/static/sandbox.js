// One sandbox: what it is, what has happened to it, what can be done to it, and a terminal in it.

import { call, get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bytes, card, clock, heading, plural, tags, when } from "./parts.js";
import { Shell } from "./shell.js";
import { Terminal } from "./terminal.js";

export function sandbox({ main, id, signal, poll }) {
  const top = h("div");
  const problem = h("p.problem", { role: "alert" });
  const facts = h("div.columns");
  const terminal = terminalCard(id, signal);
  let detail = null; // Null once it has ended.
  let history = [];
  let busy = false;
  let confirming = false;
  main.append(top, problem, terminal.element, facts);

  async function act(method, path, body) {
    [busy, confirming] = [true, false];
    draw();
    try {
      const reply = await call(method, `/sandboxes/${id}${path}`, body);
      if (reply?.[0]?.error) throw new Error(reply[0].error.message);
      if (path === "/fork" && !signal.aborted) location.hash = `#/sandboxes/${reply[0].sandbox.sandboxID}`;
      update(problem);
    } catch (error) {
      update(problem, error.message);
    }
    busy = false;
    refresh();
  }

  function draw() {
    const button = (kind, title, onclick) => h(`button${kind}`, { disabled: busy, "data-key": title, onclick }, title);
    const ask = (value) => () => {
      confirming = value;
      draw();
    };
    const actions = confirming
      ? [button(".danger", "Kill it for good", () => act("DELETE", "")), button("", "Cancel", ask(false))]
      : [
          h("a.button", { href: `#/forks/${id}` }, "Tree"),
          detail?.state === "running" && [button("", "Fork", () => act("POST", "/fork", {})), button("", "Pause", () => act("POST", "/pause", {}))],
          detail?.state === "paused" && button("", "Resume", () => act("POST", "/connect", {})),
          detail && button("", "Kill", ask(true)),
        ];
    update(top, heading(h("span.id", id), badge(detail?.state ?? "ended"), h("div.actions", actions)));
    const events = history.map((each) => h("li", { class: each.level }, h("time", clock(each.timestamp)), h("bdi", each.message)));
    update(facts, detail && card("Details", describe(detail)), card("History", h("ol.history", events)));
    terminal.follow(detail);
  }

  const refresh = poll(async () => {
    history = (await get(`/v2/sandboxes/${id}/logs`, { direction: "backward" })).logs;
    detail = await get(`/sandboxes/${id}`).catch((error) => {
      if (error.status !== 404) throw error;
      return null;
    });
    draw();
  });
}

function describe(detail) {
  const facts = {
    Template: h("bdi", detail.alias ?? detail.templateID),
    Size: `${plural(detail.cpuCount, "CPU")}, ${bytes(detail.memoryMB * 2 ** 20)} of memory, ${bytes(detail.diskSizeMB * 2 ** 20)} of disk`,
    Started: when(detail.startedAt),
    ...(detail.state === "running" ? { Timeout: [when(detail.endAt), `, then ${detail.lifecycle.onTimeout}`] } : { Paused: when(detail.endAt) }),
    Internet: detail.allowInternetAccess ? "allowed" : "blocked",
    Metadata: Object.keys(detail.metadata).length ? tags(detail.metadata) : "none",
  };
  return h("dl", Object.entries(facts).map(([name, value]) => [h("dt", name), h("dd", value)]));
}

function terminalCard(id, signal) {
  const controls = h("div.toolbar");
  const element = h("section.card", { hidden: true }, controls);
  let detail, terminal, shell;
  let isOpen = false;
  let note = "";

  async function open() {
    if (!terminal) {
      terminal = new Terminal({ input: (text) => shell?.type(text), resized: (size) => shell?.resize(size) }, signal);
      terminal.mount(element);
    }
    if (!shell || shell.hasEnded) shell = new Shell(id, detail.envdAccessToken, signal);
    [isOpen, note] = [true, "Shift+Tab leaves the terminal."];
    draw();
    terminal.focus();
    note = await shell.follow(terminal.size, (data) => terminal.write(data)).catch((error) => error.message);
    isOpen = false;
    draw();
  }

  function draw() {
    element.hidden = !detail && !terminal;
    const isRunning = detail?.state === "running";
    const title = shell && !shell.hasEnded ? "Reconnect" : "Open a shell";
    const status = detail && !isRunning ? "Resume the sandbox to use it." : note;
    update(controls, h("h2", "Terminal"), h("small", status), !isOpen && h("button.primary", { disabled: !isRunning, onclick: open }, title));
  }

  return {
    element,
    follow(latest) {
      detail = latest;
      draw();
    },
  };
}
