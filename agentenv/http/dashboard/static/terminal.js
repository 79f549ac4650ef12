// Shows a screen on the page, and takes the keyboard's input.

import { h } from "./dom.js";
import { Parser } from "./escapes.js";
import { forKey, forPaste } from "./keys.js";
import { styleOf } from "./pen.js";
import { Screen } from "./screen.js";

const SLICE_BYTES = 4096;
const TURN_MS = 20; // However much a guest writes, the page gets a turn this often.
const DRAWING_SHARE_MAX = 0.25; // Of the time.
const RULER = "x".repeat(100);

export class Terminal {
  #screen;
  #parser;
  #decoder = new TextDecoder();
  #rows = h("div");
  #field = h("textarea", { "aria-label": "Terminal input", autocapitalize: "off", spellcheck: "false" });
  #ruler = h("div.ruler", { "aria-hidden": "true" }, RULER);
  #view = h("div.terminal-view", this.#rows);
  #shown = new WeakMap(); // Each line's element.
  #cursorLine = [];
  #isDrawDue = false;
  #drawAfter = 0;
  #turnBegan = 0;

  constructor({ input, resized }, signal) {
    this.#screen = new Screen(80, 24, input);
    this.#parser = new Parser(this.#screen);
    this.#listen((text) => {
      this.#view.scrollTop = this.#view.scrollHeight;
      input(text);
    });
    const observer = new ResizeObserver(() => this.#fit() && resized(this.size));
    observer.observe(this.#view);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  get size() {
    return { cols: this.#screen.columns, rows: this.#screen.rows };
  }

  mount(parent) {
    parent.append(h("div.terminal", this.#view, this.#ruler, this.#field));
    this.#fit();
  }

  focus() {
    this.#field.focus({ preventScroll: true });
  }

  async write(data) {
    for (let start = 0; start < data.length; start += SLICE_BYTES) {
      this.#parser.feed(this.#decoder.decode(data.subarray(start, start + SLICE_BYTES), { stream: true }));
      this.#drawSoon();
      if (performance.now() - this.#turnBegan > TURN_MS) {
        await new Promise((resolve) => setTimeout(resolve));
        this.#turnBegan = performance.now();
      }
    }
  }

  #listen(input) {
    const field = this.#field;
    field.onkeydown = (event) => {
      const text = forKey(event, this.#screen.modes);
      if (text === null) return;
      event.preventDefault();
      input(text);
    };
    field.oninput = (event) => {
      if (event.isComposing) return;
      input(field.value);
      field.value = "";
    };
    field.addEventListener("compositionend", field.oninput);
    field.onpaste = (event) => {
      event.preventDefault();
      input(forPaste(event.clipboardData.getData("text/plain"), this.#screen.modes));
    };
    // While text is selected the keyboard is the browser's, so that it can be copied.
    this.#view.onclick = () => getSelection().isCollapsed && this.focus();
  }

  /** Says whether the size changed. */
  #fit() {
    const cell = this.#ruler.getBoundingClientRect();
    if (!cell.width) return false;
    const columns = Math.max(20, Math.floor((this.#view.clientWidth * RULER.length) / cell.width));
    const rows = Math.max(4, Math.floor(this.#view.clientHeight / cell.height));
    if (columns === this.#screen.columns && rows === this.#screen.rows) return false;
    this.#screen.resize(columns, rows);
    this.#drawSoon();
    return true;
  }

  #drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    // In a flood every line is new each time, and drawing would leave no time for reading.
    const draw = () => {
      const began = performance.now();
      this.#draw();
      this.#drawAfter = began + (performance.now() - began) / DRAWING_SHARE_MAX;
    };
    setTimeout(() => requestAnimationFrame(draw), this.#drawAfter - performance.now());
  }

  #draw() {
    this.#isDrawDue = false;
    const { scrollback, lines, x, y, modes } = this.#screen;
    const view = this.#view;
    const follows = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    this.#cursorLine.isStale = lines[y].isStale = true;
    this.#cursorLine = lines[y];
    const wanted = [...scrollback, ...lines].map((line) => {
      if (line.isStale || !this.#shown.has(line)) this.#shown.set(line, drawn(line, line === lines[y] && modes.showsCursor ? x : -1));
      line.isStale = false;
      return this.#shown.get(line);
    });
    const kept = new Set(wanted);
    for (const row of [...this.#rows.children]) if (!kept.has(row)) row.remove();
    let next = this.#rows.firstChild;
    for (const row of wanted) {
      if (row === next) next = next.nextSibling;
      else this.#rows.insertBefore(row, next);
    }
    if (follows) view.scrollTop = view.scrollHeight;
  }
}

function drawn(line, cursor) {
  const end = line.findLastIndex(({ text, pen }, x) => x === cursor || text !== " " || pen.background !== null || pen.inverse || pen.underline);
  const runs = [];
  for (let x = 0; x <= end; x++) {
    const { text, pen } = line[x];
    if (!text) continue;
    const width = line[x + 1]?.text === "" ? 2 : 1;
    const isCursor = cursor >= x && cursor < x + width;
    // Other characters may come from another font, so each gets a box of the right width.
    const isBoxed = text.length > 1 || text > "~";
    const last = runs.at(-1);
    if (last?.pen === pen && !(isCursor || isBoxed || last.isCursor || last.isBoxed)) last.text += text;
    else runs.push({ text, pen, width, isCursor, isBoxed });
  }
  const span = ({ text, pen, width, isCursor, isBoxed }) => h("span", { style: { ...styleOf(pen, isCursor), width: isBoxed ? `${width}ch` : "" } }, text);
  return h("div.row", runs.map(span));
}
