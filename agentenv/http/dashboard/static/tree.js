// Draws a family from left to right: a dot for each step, and a box for each sandbox at the step that it is on.

import { h } from "./dom.js";

const ROW = 40;
const MARGIN = 24;
const GAP = 30;
const BOX_WIDTH = 184;
const DOT_WIDTH = 22;

export function picture(sandboxes, steps, { nodesMax, sandboxId, chosen, choose }) {
  const placed = layOut(roots(sandboxes, steps), nodesMax);
  const width = placed.reduce((most, node) => Math.max(most, node.x + node.width), 0) + MARGIN;
  const drawing = h(
    "svg",
    { width, height: placed.at(-1).y + MARGIN + 4, role: "group", "aria-label": "Fork tree" },
    h("g", placed.filter((node) => node.parent).map(edge)),
    h("g", placed.map((node) => (node.step ? dot(node, chosen, choose) : box(node, sandboxId)))),
  );
  return { drawing, hidden: sandboxes.length + steps.length - placed.length };
}

function roots(sandboxes, steps) {
  const dots = new Map(steps.map((step) => [step.step, { step, width: DOT_WIDTH, children: [] }]));
  const boxes = new Map(sandboxes.map((sandbox) => [sandbox.sandboxID, { sandbox, width: BOX_WIDTH, children: [] }]));
  const origin = (sandbox) => dots.get(sandbox?.forkedAtStep) ?? boxes.get(sandbox?.parentID);
  for (const node of dots.values()) node.parent = dots.get(node.step.parent);
  for (const node of boxes.values()) node.parent = dots.get(node.sandbox.head) ?? origin(node.sandbox);
  const all = [...dots.values(), ...boxes.values()];
  for (const node of all) node.parent?.children.push(node);
  // A sandbox's own line runs straight on, and its forks hang below.
  const owner = (node) => (node.step ?? node.sandbox).sandboxID;
  for (const node of all) node.children.sort((a, b) => (owner(b) === owner(node)) - (owner(a) === owner(node)));
  return all.filter((node) => !node.parent);
}

/** Depth first, with no recursion, since a tree can be thousands deep. A first child shares its parent's row. */
function layOut(roots, nodesMax) {
  const placed = [];
  const waiting = roots.toReversed();
  let y = MARGIN + 4 - ROW;
  while (waiting.length && placed.length < nodesMax) {
    const node = waiting.pop();
    const { parent } = node;
    if (parent?.children[0] !== node) y += ROW;
    placed.push(Object.assign(node, { x: parent ? parent.x + parent.width + GAP : MARGIN, y }));
    for (const child of node.children.toReversed()) waiting.push(child);
  }
  return placed;
}

function edge({ x, y, parent }) {
  const from = parent.x + parent.width;
  const bend = y === parent.y ? "" : `h4 q10 0 10 10 V${y - 10} q0 10 10 10`;
  return h("path.edge", { d: `M${from} ${parent.y} ${bend} H${x}` });
}

function interactive(label, onclick) {
  return { tabindex: 0, role: "button", "aria-label": label, onclick, onkeydown: (event) => event.key === "Enter" && onclick() };
}

function dot({ x, y, step }, chosen, choose) {
  const state = step.commands.some((each) => each.exitCode) ? "failed" : "step";
  return h(
    "g.dot",
    { ...interactive(`Step ${step.step}`, () => choose(step.step)), "data-state": state, "aria-current": step.step === chosen && "true", class: !step.restorable && "gone" },
    h("title", step.label ?? (step.commands.map((each) => each.command).join("\n") || step.kind)),
    h("circle", { cx: x + DOT_WIDTH / 2, cy: y, r: DOT_WIDTH / 2 }),
    h("text", { x: x + DOT_WIDTH / 2, y }, step.step),
  );
}

function box({ x, y, sandbox: { sandboxID, state } }, current) {
  const open = () => (location.hash = `#/sandboxes/${sandboxID}`);
  return h(
    "g.box",
    { ...interactive(`${sandboxID}, ${state}`, open), "data-state": state, "aria-current": sandboxID === current && "true" },
    h("rect", { x, y: y - 14, width: BOX_WIDTH, height: 28, rx: 14 }),
    h("circle", { cx: x + 15, cy: y, r: 4 }),
    h("text", { x: x + 26, y }, sandboxID),
  );
}
