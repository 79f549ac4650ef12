// What sandboxes take of the host's memory: what each has alone, and what they share.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bar, bytes, card, heading, sandboxLink, table, tile } from "./parts.js";

const LARGEST_SHOWN = 25;

export function memory({ main, session, poll }) {
  poll(async () => {
    const [overview, node] = await Promise.all([get("/overview", { order: "memory", limit: LARGEST_SHOWN }), session.admin ? get("/admin/memory") : null]);
    const { allocatedBytes, privateBytes, mappedBytes, sharedBytes } = overview.memory;
    const resident = overview.sandboxes.filter((each) => each.memory.privateBytes);
    const whole = Math.max(allocatedBytes, privateBytes + mappedBytes);
    update(
      main,
      heading("Memory"),
      h(
        "div.tiles",
        tile("Promised", bytes(allocatedBytes), "to running sandboxes"),
        tile("Private", bytes(privateBytes), "written by one sandbox"),
        tile("Shared", bytes(sharedBytes), "pages of snapshots, held once"),
        tile("Saved", bytes(mappedBytes - sharedBytes), "by sharing them"),
      ),
      h(
        "section.card",
        h("div.toolbar", h("h2", "In all"), h("div.legend", ["private", "shared", "other"].slice(0, 2 + session.admin).map((kind) => h("span", { "data-state": kind }, kind)))),
        h(
          "div.comparison",
          row("Promised", whole, { other: allocatedBytes }),
          row("With no sharing", whole, { private: privateBytes, shared: mappedBytes }),
          row("In use", whole, { private: privateBytes, shared: sharedBytes }),
          node && host(node, overview.memory),
        ),
      ),
      card("Largest sandboxes", table(resident, (each) => each.sandboxID, columns(resident), "No sandbox is in memory.")),
    );
  });
}

function row(title, whole, parts, text = bytes(Object.values(parts).reduce((sum, each) => sum + each))) {
  return [h("span", title), bar(whole, parts), h("b", text)];
}

/** The kernel counts shared pages as available, since it can read them again. */
function host({ totalMib, availableMib, reserveMib, waiting, parked, draining }, { privateBytes }) {
  const [total, used] = [totalMib * 2 ** 20, (totalMib - availableMib) * 2 ** 20];
  const parts = { private: privateBytes, other: Math.max(0, used - privateBytes) };
  const note = `${bytes(reserveMib * 2 ** 20)} is kept in reserve. ${waiting} waiting for memory, ${parked} parked.`;
  return [h("hr"), row("The node", total, parts, `${bytes(used)} of ${bytes(total)}`), h("small", note, draining && " The node is draining.")];
}

function columns(sandboxes) {
  const whole = Math.max(...sandboxes.map(({ memory }) => memory.privateBytes + memory.mappedBytes));
  return {
    Sandbox: (each) => sandboxLink(each.sandboxID),
    State: (each) => badge(each.state),
    Resident: ({ memory }) => h("span.wide", bar(whole, { private: memory.privateBytes, shared: memory.mappedBytes })),
    Private: ({ memory }) => bytes(memory.privateBytes),
    "Shared pages mapped": ({ memory }) => bytes(memory.mappedBytes),
    Promised: ({ memory }) => bytes(memory.allocatedBytes),
  };
}
