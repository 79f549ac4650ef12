// Splits a terminal's output into characters, controls and escape sequences (ECMA-48), however it is cut up.

const SEQUENCE_CHARACTERS_MAX = 128; // A longer one is skipped.
const CSI = /^([<=>?]?)([\d:;]*)([ -/]*)$/;

export class Parser {
  #state = "text";
  #collected = "";
  #screen;

  /** `screen` has `print`, `control`, `escape` and `command`. */
  constructor(screen) {
    this.#screen = screen;
  }

  feed(text) {
    for (const character of text) this.#take(character);
  }

  #take(character) {
    if (character === "\x1b") [this.#state, this.#collected] = ["escape", ""];
    else if (character === "\x18" || character === "\x1a") this.#state = "text";
    // Strings set titles, links and the clipboard. A guest gets to do none of that.
    else if (this.#state === "string") this.#state = character === "\x07" ? "text" : "string";
    else if (character < " ") this.#screen.control(character);
    else if (character >= "\x7f" && character < "\xa0") return;
    else if (this.#state === "text") this.#screen.print(character);
    else if (character < (this.#state === "escape" ? "0" : "@")) {
      if (this.#collected.length < SEQUENCE_CHARACTERS_MAX) this.#collected += character;
    } else if (this.#state === "escape") this.#endEscape(character);
    else this.#endCommand(character);
  }

  #endEscape(final) {
    if (!this.#collected && final === "[") this.#state = "command";
    else if (!this.#collected && "]PX^_".includes(final)) this.#state = "string";
    else {
      this.#state = "text";
      this.#screen.escape(this.#collected + final);
    }
  }

  #endCommand(final) {
    this.#state = "text";
    const match = this.#collected.length < SEQUENCE_CHARACTERS_MAX && CSI.exec(this.#collected);
    // Each parameter is a list, since colours have sub-parameters.
    if (match) this.#screen.command(match[1] + match[3] + final, match[2].split(";").map((each) => each.split(":").map(Number)));
  }
}
