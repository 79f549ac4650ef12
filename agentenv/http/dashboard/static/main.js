// Signing in, and choosing the view by the URL's fragment. Another window can set that, so it only ever selects.

import { actors } from "./actors.js";
import { get, poll, useKey } from "./api.js";
import { h, update } from "./dom.js";
import { forks } from "./forks.js";
import { memory } from "./memory.js";
import { sandbox } from "./sandbox.js";
import { sandboxes } from "./sandboxes.js";
import { template, templates } from "./templates.js";

const SECTIONS = {
  sandboxes: { title: "Sandboxes", all: sandboxes, one: sandbox },
  forks: { title: "Forks", all: forks, one: forks },
  templates: { title: "Templates", all: templates, one: template },
  memory: { title: "Memory", all: memory },
  actors: { title: "Actors", all: actors, needsAdmin: true },
};

let leaving = new AbortController();

const brand = () => h("div.brand", h("img", { src: "icon.svg", alt: "" }), "AgentENV");

function signIn(message = "") {
  leaving.abort();
  useKey("");
  window.onhashchange = null;
  const input = h("input", { type: "password", id: "key", autocomplete: "off", required: true });
  const problem = h("p.problem", { role: "alert" }, message);
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      if (!/^[!-~]+$/.test(input.value.trim())) throw new Error("a key has only ASCII letters, digits and signs");
      useKey(input.value.trim());
      enter(await get("/overview", { limit: 0 }));
    } catch (error) {
      update(problem, error.message);
    }
  };
  const hint = ["The operator's key is in ", h("code", "secrets/api-key"), " in the server's home. The browser keeps it only while this page is open."];
  const form = [h("label", { for: "key" }, "API key"), input, problem, h("button.primary", "Sign in"), h("small", hint)];
  document.body.replaceChildren(h("form.card.sign-in", { onsubmit }, brand(), form));
  input.focus();
}

function enter(session) {
  const sections = new Map(Object.entries(SECTIONS).filter(([, each]) => session.admin || !each.needsAdmin));
  const links = h("nav");
  const content = h("div.content");
  const emulated = session.accelerator === "tcg" && h("small", "Guests are emulated, which is about 10 times slower than KVM.");
  const account = h("footer", emulated, h("span", "Team ", h("b", session.team)), h("button", { onclick: () => signIn() }, "Sign out"));
  document.body.replaceChildren(h("aside", brand(), links, account), content);

  window.onhashchange = () => {
    const [, asked, id] = location.hash.match(/^#\/(\w+)(?:\/([\w-]+))?$/) ?? [];
    const name = sections.has(asked) ? asked : "sandboxes";
    const section = sections.get(name);
    update(links, [...sections].map(([key, { title }]) => h("a", { href: `#/${key}`, "aria-current": key === name && "page" }, title)));
    document.title = `${section.title} · AgentENV`;
    show(content, (id && section.one) || section.all, { session, id });
  };
  window.onhashchange();
}

function show(content, view, { session, id }) {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const problem = h("p.problem.banner", { role: "alert" });
  const main = h("main");
  const report = (error) => {
    if (signal.aborted) return;
    if (error?.status === 401) signIn("this key is no longer valid");
    else update(problem, error?.message);
  };
  content.replaceChildren(problem, main);
  view({ main, session, id, signal, poll: (job) => poll(job, signal, report) });
}

signIn();
