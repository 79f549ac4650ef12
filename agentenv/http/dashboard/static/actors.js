// The supervision tree and the pools.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { badge, bar, card, heading, number, searchBox, table, tile } from "./parts.js";

const CHILDREN_SHOWN = 50;
const OPEN_UP_TO = 8;

export function actors({ main, poll }) {
  const tiles = h("div.tiles");
  const list = h("div.actors");
  const pools = h("div");
  const toggled = new Map(); // Whether each branch is open, once the user has said.
  let tree = [];
  let search = "";

  const matches = (actor) => actor.name.includes(search) || actor.children.some(matches);

  function rows(actors, path) {
    const found = path.includes(search) ? actors : actors.filter(matches);
    // Of many, those in trouble come first.
    const shown = found.length > CHILDREN_SHOWN ? found.toSorted((a, b) => b.restarts - a.restarts || b.mail - a.mail).slice(0, CHILDREN_SHOWN) : found;
    const lines = shown.map((actor) => {
      const its = `${path}/${actor.name}`;
      const isOpen = toggled.get(its) ?? Boolean(search || actor.children.length <= OPEN_UP_TO);
      const onclick = () => {
        toggled.set(its, !isOpen);
        draw();
      };
      const name = actor.children.length
        ? h("button.id", { "aria-expanded": String(isOpen), onclick }, actor.name, h("span.tag.after", number(actor.children.length)))
        : h("span.id", actor.name);
      const amount = (value, state) => h("span", value ? badge(state, number(value)) : h("small", "0"));
      const line = h("div.line", name, amount(actor.allRestarts, "failed"), amount(actor.allMail, "building"));
      return h("li", { "data-key": actor.name }, line, isOpen && actor.children.length > 0 && rows(actor.children, its));
    });
    return h("ul", lines, found.length > shown.length && h("li", h("div.line", h("small", `and ${number(found.length - shown.length)} more`))));
  }

  function draw() {
    update(list, h("div.line.titles", h("span", "Actor"), h("span", "Restarts"), h("span", "Mail")), rows(tree, ""));
  }

  const box = searchBox("Search actors", (text) => {
    search = text;
    draw();
  });
  main.append(heading("Actors"), tiles, h("div.columns", h("section.card", h("div.toolbar", box), list), card("Pools", pools)));

  poll(async () => {
    const [children, levels] = await Promise.all([get("/admin/actors"), get("/admin/pools")]);
    const root = totalled({ children, restarts: 0, mail: 0 });
    tree = root.children;
    update(tiles, tile("Actors", number(root.count - 1), "on this node"), tile("Restarts", number(root.allRestarts), "of those that live"), tile("Mail", number(root.allMail), "waiting or in hand"));
    update(pools, table(Object.entries(levels), ([name]) => name, POOL_COLUMNS, "There are no pools."));
    draw();
  });
}

const POOL_COLUMNS = {
  Pool: ([name]) => h("span.id.cut", name),
  Ready: ([, { ready, wanted }]) => h("span.amount", bar(Math.max(ready, wanted), { shared: ready }), `${ready} / ${wanted}`),
};

/** A branch's figures include its children's, so that trouble shows while it is closed. */
function totalled(actor) {
  const children = (actor.children ?? []).map(totalled);
  const sum = (field, own) => children.reduce((total, child) => total + child[field], own);
  return { ...actor, children, count: sum("count", 1), allRestarts: sum("allRestarts", actor.restarts), allMail: sum("allMail", actor.mail) };
}
