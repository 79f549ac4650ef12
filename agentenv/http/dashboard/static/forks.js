// Families of sandboxes, and one of them as a picture: its forks, and the steps between them.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bytes, card, empty, heading, lastPageAtMost, number, pager, plural, sandboxLink, when } from "./parts.js";
import { picture } from "./tree.js";

const FAMILIES_SHOWN = 10;
const NODES_AT_A_TIME = 400;

export function forks({ main, id, poll }) {
  const body = h("div.split");
  let families = [];
  let family;
  let steps = [];
  let offset = null;
  let nodesMax = NODES_AT_A_TIME;
  let chosen = null; // A step's number.
  main.append(heading("Forks"), body);

  const redrawing = (change) => (value) => {
    change(value);
    draw();
  };

  function draw() {
    if (!family) return update(body, card("", empty(id ? "This sandbox has ended, and so have all its forks." : "No sandbox has been forked. Try `aenv fork`.")));
    offset = lastPageAtMost(offset ?? Math.floor(families.indexOf(family) / FAMILIES_SHOWN) * FAMILIES_SHOWN, FAMILIES_SHOWN, families.length);
    const links = families.slice(offset, offset + FAMILIES_SHOWN).map((each) =>
      h("a", { href: `#/forks/${each[0].sandboxID}`, "aria-current": each === family && "true" }, h("span.id", each[0].rootID), h("small", summary(each))),
    );
    const { drawing, hidden } = picture(family, steps, { nodesMax, sandboxId: id, chosen, choose: redrawing((step) => (chosen = step)) });
    const more = hidden > 0 && h("footer.pager", h("span", `${number(hidden)} more are not shown`), h("button", { onclick: redrawing(() => (nodesMax += NODES_AT_A_TIME)) }, "Show more"));
    const step = steps.find((each) => each.step === chosen);
    update(
      body,
      card("Trees", h("div.choices", links), pager(offset, FAMILIES_SHOWN, families.length, redrawing((to) => (offset = to)))),
      h("div.stack", h("section.card", h("div.toolbar", h("h2", summary(family)), legend(steps)), h("div.canvas", drawing), more), step && describe(step)),
    );
  }

  poll(async () => {
    const byRoot = new Map();
    for (const branch of await get("/sandbox-trees")) byRoot.get(branch.rootID)?.push(branch) ?? byRoot.set(branch.rootID, [branch]);
    const isAsked = (members) => members.some((each) => each.sandboxID === id);
    const all = [...byRoot.values()].filter((members) => members.length > 1 || members[0].head !== null || isAsked(members)).reverse();
    const shown = id ? all.find(isAsked) : (all.find((members) => members[0].rootID === family?.[0].rootID) ?? all[0]);
    const alive = shown?.find((each) => each.state !== "ended");
    const tree = alive && (await get(`/sandboxes/${alive.sandboxID}/steps`));
    if (tree) shown.splice(0, Infinity, ...tree.sandboxes);
    [families, family, steps] = [all, shown, tree?.steps ?? []];
    draw();
  });
}

function summary(family) {
  const running = family.filter((each) => each.state === "running").length;
  return `${plural(family.length, "sandbox", "sandboxes")}, ${running} running`;
}

function legend(steps) {
  const states = { running: "running", paused: "paused", ended: "ended", ...(steps.length && { step: "step", failed: "failed step" }) };
  return h("div.legend", Object.entries(states).map(([state, text]) => h("span", { "data-state": state }, text)));
}

function describe(step) {
  const outcome = (code) => (code === null ? badge("building", "unfinished") : badge(code ? "failed" : "ready", `exit ${code}`));
  return card(
    [`Step ${step.step}`, step.label && [": ", h("bdi", step.label)]],
    h(
      "dl",
      [h("dt", "Taken"), h("dd", when(step.createdAt), " in ", sandboxLink(step.sandboxID), ` (${step.kind})`)],
      [h("dt", "Size"), h("dd", step.restorable ? bytes(step.sizeBytes) : "no longer kept")],
      step.commands.map((each) => [h("dt", outcome(each.exitCode)), h("dd", h("code", each.command))]),
    ),
  );
}
