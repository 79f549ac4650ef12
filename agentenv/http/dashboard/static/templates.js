// Templates, and one template's builds with their logs.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bytes, card, clock, empty, heading, lastPageAtMost, number, pager, plural, searchBox, table, when } from "./parts.js";

const PAGE = 50;
const LOG_PAGE = 100;
const LOG_LINES_MAX = 5000;
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

const nameOf = (template) => template.names[0] ?? template.templateID;

export function templates({ main, poll }) {
  const list = h("div");
  let all = [];
  let search = "";
  let offset = 0;

  function draw(wanted = offset) {
    const found = all.filter((each) => `${each.names} ${each.templateID}`.includes(search));
    offset = lastPageAtMost(wanted, PAGE, found.length);
    update(list, table(found.slice(offset, offset + PAGE), (each) => each.templateID, COLUMNS, "No template matches."), pager(offset, PAGE, found.length, draw));
  }

  const box = searchBox("Search templates", (text) => {
    search = text;
    draw(0);
  });
  main.append(heading("Templates"), h("section.card", h("div.toolbar", box), list));
  poll(async () => {
    all = (await Promise.all([get("/templates"), get("/default-templates")])).flat();
    draw();
  });
}

const COLUMNS = {
  Template: (each) => [h("a", { href: `#/templates/${each.templateID}` }, h("bdi", nameOf(each))), each.public && h("span.tag.after", "stock")],
  "Latest build": (each) => badge(each.buildStatus),
  Size: (each) => `${plural(each.cpuCount, "CPU")}, ${bytes(each.memoryMB * 2 ** 20)}`,
  Builds: (each) => number(each.buildCount),
  Updated: (each) => when(each.updatedAt),
};

export function template({ main, id, signal, poll }) {
  const top = h("div");
  const builds = h("div.choices");
  const outcome = h("div");
  const lines = h("div.log", { role: "log", tabindex: 0 });
  let shown = null; // The build whose log is shown, and how far that has been read.
  main.append(top, h("div.split", card("Builds", builds), card("Log", outcome, lines)));

  function choose(buildId) {
    shown = { buildId, offset: 0, isWhole: false };
    lines.replaceChildren();
    update(outcome);
  }

  async function readOn(build) {
    while (!build.isWhole && !signal.aborted) {
      const { status, reason, logEntries } = await get(`/templates/${id}/builds/${build.buildId}/status`, { logsOffset: build.offset, limit: LOG_PAGE });
      if (build !== shown) return;
      build.offset += logEntries.length;
      append(lines, logEntries);
      const note = build.offset > LOG_LINES_MAX ? `These are the last ${number(LOG_LINES_MAX)} lines.` : !build.offset && "This build has no log.";
      update(outcome, reason && h("p.problem", h("bdi", reason.message.split("\n")[0])), note && empty(note));
      if (logEntries.length < LOG_PAGE) return void (build.isWhole = status === "ready" || status === "error");
    }
  }

  const refresh = poll(async () => {
    const found = await get(`/templates/${id}`);
    if (!found.builds.some((each) => each.buildID === shown?.buildId)) choose(found.builds[0].buildID);
    const choice = ({ buildID, status, createdAt, tags }) => {
      const onclick = () => {
        choose(buildID);
        refresh();
      };
      return h("button", { "aria-current": buildID === shown.buildId && "true", onclick }, h("span", h("span.id", buildID.slice(0, 8)), " ", badge(status)), h("small", when(createdAt), tags.map((tag) => h("span.tag.after", tag))));
    };
    update(top, heading(h("bdi", nameOf(found)), h("small.id", found.templateID)));
    update(builds, found.builds.map(choice));
    await readOn(shown);
  });
}

function append(lines, entries) {
  const follows = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 8;
  lines.append(...entries.map((each) => h("div", { class: each.level }, h("time", clock(each.timestamp)), h("bdi", each.message.replace(ESCAPES, "")))));
  for (let extra = lines.childElementCount - LOG_LINES_MAX; extra > 0; extra--) lines.firstChild.remove();
  if (follows) lines.scrollTop = lines.scrollHeight;
}
