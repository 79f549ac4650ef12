// What xterm sends for a key or a paste.

const BY_LETTER = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", End: "F", Home: "H", F1: "P", F2: "Q", F3: "R", F4: "S" };
const BY_NUMBER = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21, F11: 23, F12: 24 };
const BY_CHARACTER = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
const WITH_CONTROL = { " ": "\0", "/": "\x1f" };

/** Null for a key that is the browser's, or that will arrive as text. */
export function forKey(event, { applicationKeys }) {
  const { key, shiftKey, altKey, ctrlKey } = event;
  const isBrowsers = event.metaKey || (shiftKey && (key === "Tab" || key === "Insert" || (ctrlKey && /^[a-z]$/i.test(key))));
  if (isBrowsers || event.isComposing || event.getModifierState("AltGraph")) return null;
  const modifiers = 1 + shiftKey + 2 * altKey + 4 * ctrlKey;
  if (key in BY_LETTER) {
    if (modifiers > 1) return `\x1b[1;${modifiers}${BY_LETTER[key]}`;
    return `\x1b${applicationKeys || key[0] === "F" ? "O" : "["}${BY_LETTER[key]}`;
  }
  if (key in BY_NUMBER) return `\x1b[${BY_NUMBER[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  const prefix = altKey ? "\x1b" : "";
  if (key in BY_CHARACTER) return prefix + BY_CHARACTER[key];
  if (ctrlKey && key in WITH_CONTROL) return prefix + WITH_CONTROL[key];
  if (ctrlKey) return /^[@-_a-z]$/.test(key) ? prefix + String.fromCharCode(key.charCodeAt(0) & 31) : null;
  return altKey && /^[ -~]$/.test(key) ? prefix + key : null;
}

/** Without escapes, with which pasted text could end its own bracket and run as commands. */
export function forPaste(text, { marksPastes }) {
  const plain = text.replace(/\r?\n/g, "\r").replace(/[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]/g, "");
  return marksPastes ? `\x1b[200~${plain}\x1b[201~` : plain;
}
