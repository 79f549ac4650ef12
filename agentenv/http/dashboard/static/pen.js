// How characters are drawn: what `CSI ... m` sets. A colour is null, one of 256, or [red, green, blue].

export const PLAIN = Object.freeze({ foreground: null, background: null });

const SWITCHES = {
  1: { bold: true }, 2: { faint: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true },
  8: { hidden: true }, 9: { struck: true }, 22: { bold: false, faint: false }, 23: { italic: false },
  24: { underline: false }, 27: { inverse: false }, 28: { hidden: false }, 29: { struck: false },
  39: { foreground: null }, 49: { background: null },
};

export function changed(pen, parameters) {
  for (let index = 0; index < parameters.length; index++) {
    const [code, ...details] = parameters[index];
    const side = code % 60 >= 40 ? "background" : "foreground";
    if (code === 0) pen = PLAIN;
    else if (code === 4 && details[0] === 0) pen = { ...pen, underline: false };
    else if (code in SWITCHES) pen = { ...pen, ...SWITCHES[code] };
    else if (code === 38 || code === 48 || code === 58) {
      if (!details.length) {
        details.push(...parameters.slice(index + 1, index + (parameters[index + 1]?.[0] === 5 ? 3 : 5)).flat());
        index += details.length;
      }
      const colour = details[0] === 5 ? details[1] & 255 : details.slice(-3).map((level) => level & 255);
      if (code !== 58) pen = { ...pen, [side]: colour };
    } else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) {
      pen = { ...pen, [side]: (code % 10) + (code >= 90 ? 8 : 0) };
    }
  }
  return pen;
}

export function styleOf(pen, isCursor) {
  let [front, back] = [css(pen.foreground), css(pen.background)];
  if (Boolean(pen.inverse) !== isCursor) [front, back] = [back || "var(--terminal)", front || "var(--terminal-text)"];
  return {
    color: pen.hidden ? "transparent" : front,
    backgroundColor: back,
    fontWeight: pen.bold ? "bold" : "",
    fontStyle: pen.italic ? "italic" : "",
    opacity: pen.faint ? "0.65" : "",
    textDecoration: `${pen.underline ? "underline" : ""} ${pen.struck ? "line-through" : ""}`.trim(),
  };
}

function css(colour) {
  if (colour === null) return "";
  if (Array.isArray(colour)) return `rgb(${colour})`;
  if (colour < 16) return `var(--ansi-${colour})`;
  if (colour >= 232) return css(Array(3).fill(8 + 10 * (colour - 232)));
  return css([36, 6, 1].map((place) => Math.floor((colour - 16) / place) % 6).map((level) => level && 55 + 40 * level));
}
