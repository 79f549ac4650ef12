// The list of sandboxes. The server searches and pages, so the page's size does not grow with the node's.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bar, bytes, heading, lastPageAtMost, number, pager, sandboxLink, searchBox, table, tags, tile, when } from "./parts.js";

const STATES = { live: "Live", running: "Running", paused: "Paused", ended: "Ended" };

const query = { state: "live", offset: 0, limit: 50 }; // Kept, for the way back from a sandbox.

export function sandboxes({ main, poll }) {
  const tiles = h("div.tiles");
  const filter = h("div.segments");
  const list = h("div");
  let search = "";

  const change = (changes) => {
    Object.assign(query, { offset: 0 }, changes);
    refresh();
  };
  const box = searchBox("Search ids, templates and metadata", (text) => {
    search = text;
    change({});
  });
  main.append(heading("Sandboxes"), tiles, h("section.card", h("div.toolbar", box, filter), list));

  const refresh = poll(async () => {
    const { counts, memory, matches, sandboxes } = await get("/overview", { ...query, search });
    const offset = lastPageAtMost(query.offset, query.limit, matches);
    if (offset !== query.offset) return change({ offset });
    update(
      tiles,
      tile("Running", number(counts.running ?? 0), `${bytes(memory.allocatedBytes)} promised`),
      tile("Paused", number(counts.paused ?? 0), "kept on disk"),
      tile("Ended", number(counts.ended ?? 0), "in the last day"),
      tile("Memory in use", bytes(memory.privateBytes + memory.sharedBytes), `${bytes(memory.mappedBytes - memory.sharedBytes)} saved by sharing`),
    );
    update(filter, Object.entries(STATES).map(([state, title]) => h("button", { "aria-pressed": String(state === query.state), onclick: () => change({ state }) }, title)));
    const nothing = search || query.state !== "live" ? "No sandbox matches." : "There are no sandboxes yet. Start one with `aenv start base`.";
    update(
      list,
      table(sandboxes, (each) => each.sandboxID, query.state === "ended" ? ENDED : LIVE, nothing),
      pager(offset, query.limit, matches, (offset) => change({ offset })),
    );
  });
}

const NAMES = {
  Sandbox: (each) => sandboxLink(each.sandboxID),
  State: (each) => badge(each.state),
  Template: (each) => h("bdi.cut", each.template),
};

const LIVE = {
  ...NAMES,
  "Private memory": ({ memory }) =>
    h("span.amount", bar(memory.allocatedBytes, { private: memory.privateBytes }), `${memory.privateBytes ? bytes(memory.privateBytes) : "–"} / ${bytes(memory.allocatedBytes)}`),
  Started: (each) => when(each.startedAt),
  Timeout: (each) => (each.state === "paused" ? "–" : when(each.endAt)),
  Metadata: (each) => h("span.cut", tags(each.metadata)),
};

const ENDED = { ...NAMES, Reason: (each) => badge(each.fault === "host" ? "error" : "ended", each.reason), Started: LIVE.Started, Ended: (each) => when(each.endAt) };
