// A terminal's cells and cursor, and what xterm's sequences do to them. It knows nothing of the page.

import { PLAIN, changed } from "./pen.js";

const SCROLLBACK_LINES_MAX = 2000;
const CELL_CHARACTERS_MAX = 16; // With its combining marks.
const TAB_COLUMNS = 8;
const LINE_DRAWING = "◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·"; // For ` to ~.
const NO_WIDTH = /(?!\u00ad)[\p{Mn}\p{Me}\p{Cf}\u1160-\u11ff]/u;
const WIDE =
  /(?!\p{Regional_Indicator})[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\u303e\u3041-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}]/u;

const clamp = (value, least, most) => Math.max(least, Math.min(most, value));

/** A line is an array of cells `{text, pen}`, with `isStale` set when it changes. A wide character's second has no text. */
export class Screen {
  scrollback = [];
  #reply;
  #mainLines; // Set while the alternate screen is shown.
  #top;
  #bottom;
  #wrapsNext; // The last column has just been written, and the cursor is still on it.
  #pen;
  #charsets;
  #shift;
  #saved;
  #tabs;
  #lastPrinted;

  constructor(columns, rows, reply) {
    [this.columns, this.rows, this.#reply] = [columns, rows, reply];
    this.#reset();
  }

  resize(columns, rows) {
    for (const lines of [this.lines, this.#mainLines].filter(Boolean)) {
      while (lines.length > rows) {
        if (lines === this.lines && this.y < lines.length - 1) lines.pop();
        else {
          const line = lines.shift();
          if (lines === (this.#mainLines ?? this.lines)) this.#remember(line);
          if (lines === this.lines) this.y--;
        }
      }
      while (lines.length < rows) lines.push([]);
      for (const line of lines) {
        this.#split(line, columns);
        line.length = Math.min(line.length, columns);
        while (line.length < columns) line.push({ text: " ", pen: PLAIN });
      }
    }
    for (let x = this.columns; x < columns; x++) if (x % TAB_COLUMNS === 0) this.#tabs.add(x);
    [this.columns, this.rows, this.#top, this.#bottom] = [columns, rows, 0, rows - 1];
    this.#move(this.x, this.y);
  }

  print(character) {
    if (this.#charsets[this.#shift] === "0") character = LINE_DRAWING[character.codePointAt(0) - 96] ?? character;
    const width = character < "\u0300" ? 1 : NO_WIDTH.test(character) ? 0 : WIDE.test(character) ? 2 : 1;
    if (!width) return this.#combine(character);
    if (this.#wrapsNext || this.x + width > this.columns) {
      if (this.modes.wraps) this.escape("E");
      else this.x = this.columns - width;
    }
    if (this.modes.inserts) this.#insertCells(width);
    const line = this.lines[this.y];
    this.#split(line, this.x);
    this.#split(line, this.x + width);
    line[this.x] = { text: character, pen: this.#pen };
    if (width === 2) line[this.x + 1] = { text: "", pen: this.#pen };
    this.#wrapsNext = this.x + width === this.columns;
    this.x = Math.min(this.x + width, this.columns - 1);
    this.#lastPrinted = character;
  }

  control(character) {
    switch (character) {
      case "\b": return this.#move(this.x - 1, this.y);
      case "\t": return this.#tab(1, 1);
      case "\n": case "\v": case "\f": return this.#lineFeed();
      case "\r": return this.#move(0, this.y);
      case "\x0e": return void (this.#shift = 1);
      case "\x0f": return void (this.#shift = 0);
    }
  }

  escape(name) {
    switch (name) {
      case "7": return this.#save();
      case "8": return this.#restore();
      case "D": return this.#lineFeed();
      case "E": this.x = 0; return this.#lineFeed();
      case "H": return void this.#tabs.add(this.x);
      case "M": return this.y === this.#top ? this.#scrollDown(this.#top, 1) : this.#move(this.x, this.y - 1);
      case "c": return this.#reset();
      default: if ("()".includes(name[0])) this.#charsets["()".indexOf(name[0])] = name[1];
    }
  }

  command(name, parameters) {
    const [first, second = 0] = parameters.map(([value]) => value);
    const count = first || 1;
    const { x, y } = this;
    const isInRegion = y >= this.#top && y <= this.#bottom;
    const above = Math.max(y - count, y >= this.#top ? this.#top : 0);
    const below = Math.min(y + count, y <= this.#bottom ? this.#bottom : this.rows - 1);
    switch (name) {
      case "A": return this.#move(x, above);
      case "B": case "e": return this.#move(x, below);
      case "C": case "a": return this.#move(x + count, y);
      case "D": return this.#move(x - count, y);
      case "E": return this.#move(0, below);
      case "F": return this.#move(0, above);
      case "G": case "`": return this.#move(count - 1, y);
      case "H": case "f": return this.#place(second - 1, count - 1);
      case "d": return this.#place(x, count - 1);
      case "I": return this.#tab(1, count);
      case "Z": return this.#tab(-1, count);
      case "g": return void (first === 3 ? this.#tabs.clear() : first === 0 && this.#tabs.delete(x));
      case "J": case "?J": return this.#eraseInDisplay(first);
      case "K": case "?K": return this.#eraseInLine(first);
      case "X": return this.#erase(y, x, x + count);
      case "@": return this.#insertCells(count);
      case "P": return this.#deleteCells(count);
      case "L": if (isInRegion) { this.#scrollDown(y, count); this.#move(0, y); } return;
      case "M": if (isInRegion) { this.#scrollUp(y, count); this.#move(0, y); } return;
      case "S": return void this.#scrollUp(this.#top, count);
      case "T": return this.#scrollDown(this.#top, count);
      case "b": return this.#repeat(count);
      case "m": return void (this.#pen = changed(this.#pen, parameters));
      case "r": return this.#setRegion(count - 1, Math.min(second || this.rows, this.rows) - 1);
      case "s": return this.#save();
      case "u": return this.#restore();
      case "h": case "l": if (first === 4) this.modes.inserts = name === "h"; return;
      case "?h": case "?l": return parameters.forEach(([mode]) => this.#setMode(mode, name === "?h"));
      case "!p": return this.#resetModes();
      case "c": return this.#reply("\x1b[?1;2c");
      case "n":
        if (first === 5) this.#reply("\x1b[0n");
        if (first === 6) this.#reply(`\x1b[${y + 1 - (this.modes.isRelative ? this.#top : 0)};${x + 1}R`);
    }
  }

  #reset() {
    this.#resetModes();
    this.lines = this.#blankLines(this.rows);
    this.#mainLines = null;
    this.#tabs = new Set(Array.from({ length: this.columns }, (_, x) => x).filter((x) => x % TAB_COLUMNS === 0));
    this.#move(0, 0);
  }

  #resetModes() {
    this.modes = { wraps: true, showsCursor: true, inserts: false, isRelative: false, applicationKeys: false, marksPastes: false };
    [this.#top, this.#bottom, this.#pen, this.#charsets, this.#shift, this.#saved] = [0, this.rows - 1, PLAIN, ["B", "B"], 0, {}];
  }

  #setMode(mode, isOn) {
    const name = { 1: "applicationKeys", 6: "isRelative", 7: "wraps", 25: "showsCursor", 2004: "marksPastes" }[mode];
    if (name) this.modes[name] = isOn;
    if (mode === 6) this.#place(0, 0);
    if (![47, 1047, 1049].includes(mode) || isOn === Boolean(this.#mainLines)) return;
    if (isOn && mode === 1049) this.#save();
    [this.lines, this.#mainLines] = isOn ? [this.#blankLines(this.rows), this.lines] : [this.#mainLines, null];
    if (!isOn && mode === 1049) this.#restore();
  }

  #setRegion(top, bottom) {
    if (top >= bottom) return;
    [this.#top, this.#bottom] = [top, bottom];
    this.#place(0, 0);
  }

  // The cursor

  #move(x, y) {
    [this.x, this.y, this.#wrapsNext] = [clamp(x, 0, this.columns - 1), clamp(y, 0, this.rows - 1), false];
  }

  #place(x, y) {
    this.#move(x, this.modes.isRelative ? Math.min(this.#top + y, this.#bottom) : y);
  }

  #tab(direction, count) {
    let { x } = this;
    while (count && x + direction >= 0 && x + direction < this.columns) count -= this.#tabs.has((x += direction));
    if (x !== this.x) this.#move(x, this.y);
  }

  /** Each screen has its own. */
  #save() {
    this.#saved[this.#mainLines ? "alternate" : "main"] = [this.x, this.y, this.#pen, [...this.#charsets]];
  }

  #restore() {
    const [x, y, pen, charsets] = this.#saved[this.#mainLines ? "alternate" : "main"] ?? [0, 0, PLAIN, ["B", "B"]];
    [this.#pen, this.#charsets] = [pen, [...charsets]];
    this.#move(x, y);
  }

  // Lines

  #lineFeed() {
    const scrolls = this.y === this.#bottom;
    const [gone] = scrolls ? this.#scrollUp(this.#top, 1) : [];
    if (gone && this.#top === 0 && !this.#mainLines) this.#remember(gone);
    this.#move(this.x, scrolls ? this.y : this.y + 1);
  }

  #remember(line) {
    if (this.scrollback.push(line) > SCROLLBACK_LINES_MAX) this.scrollback.shift();
  }

  #scrollUp(top, count) {
    const gone = this.lines.splice(top, Math.min(count, this.#bottom + 1 - top));
    this.lines.splice(this.#bottom + 1 - gone.length, 0, ...this.#blankLines(gone.length));
    return gone;
  }

  #scrollDown(top, count) {
    count = Math.min(count, this.#bottom + 1 - top);
    this.lines.splice(this.#bottom + 1 - count, count);
    this.lines.splice(top, 0, ...this.#blankLines(count));
  }

  #blankLines(count) {
    return Array.from({ length: count }, () => this.#blanks(this.columns));
  }

  // Cells

  #blanks(count) {
    const { background } = this.#pen;
    return Array(count).fill({ text: " ", pen: background === null ? PLAIN : { ...PLAIN, background } });
  }

  /** Before a change that begins or ends at `x`. Half a wide character cannot stay. */
  #split(line, x) {
    if (line[x]?.text === "") line.fill({ text: " ", pen: line[x].pen }, x - 1, x + 1);
    line.isStale = true;
  }

  #combine(mark) {
    const line = this.lines[this.y];
    let x = this.#wrapsNext ? this.x : this.x - 1;
    if (line[x]?.text === "") x--;
    if (line[x]?.text.length < CELL_CHARACTERS_MAX) line[x] = { ...line[x], text: line[x].text + mark };
    line.isStale = true;
  }

  #repeat(count) {
    for (let left = this.#lastPrinted ? Math.min(count, this.columns) : 0; left; left--) this.print(this.#lastPrinted);
  }

  #erase(y, from, to) {
    this.#split(this.lines[y], from);
    this.#split(this.lines[y], to);
    this.lines[y].fill(this.#blanks(1)[0], from, to);
    this.#wrapsNext = false;
  }

  #eraseInLine(part) {
    if (part <= 2) this.#erase(this.y, part === 0 ? this.x : 0, part === 1 ? this.x + 1 : this.columns);
  }

  #eraseInDisplay(part) {
    if (part === 3) this.scrollback = [];
    if (part > 2) return;
    this.#eraseInLine(part);
    for (let y = 0; y < this.rows; y++) if (y < this.y ? part !== 0 : y > this.y && part !== 1) this.#erase(y, 0, this.columns);
  }

  #insertCells(count) {
    const line = this.lines[this.y];
    this.#split(line, this.x);
    line.splice(this.x, 0, ...this.#blanks(Math.min(count, this.columns)));
    this.#split(line, this.columns);
    line.length = this.columns;
    this.#wrapsNext = false;
  }

  #deleteCells(count) {
    const line = this.lines[this.y];
    this.#erase(this.y, this.x, this.x + count);
    line.push(...this.#blanks(line.splice(this.x, count).length));
  }
}
