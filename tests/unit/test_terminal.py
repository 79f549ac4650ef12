"""The dashboard's terminal, which needs no browser."""

import json
import subprocess

import pytest

from tests.clients import NODE
from tests.prepared import ROOT

STATIC = ROOT / "agentenv/http/dashboard/static"
PRELUDE = """
import { Parser } from "./escapes.js";
import { forKey, forPaste } from "./keys.js";
import { styleOf } from "./pen.js";
import { Screen } from "./screen.js";
const text = (lines) => lines.map((line) => line.map((cell) => cell.text).join("").trimEnd()).join("|");
function shown(output, columns = 6, rows = 4) {
  const screen = new Screen(columns, rows, (reply) => (screen.replies = (screen.replies ?? "") + reply));
  const parser = new Parser(screen);
  for (const character of output) parser.feed(character);
  return screen;
}
"""

# The output, with ^ for ESC, and the four rows that it leaves.
CASES = {
    "wraps only when more comes": ("abcdef\r\nghijklm", "abcdef|ghijkl|m|"),
    "no wrap": ("^[?7labcdefgh", "abcdeh|||"),
    "scrolls": ("1\r\n2\r\n3\r\n4\r\n5", "2|3|4|5"),
    "moves and clamps": ("^[2;3Ha^[9Ab^[99Dc^[99;99Hd", "c  b|  a||     d"),
    "erases in a line": ("abcdef^[3G^[K\r\nabcdef^[3G^[1K\r\nabcdef^[2G^[2X", "ab|   def|a  def|"),
    "erases below": ("ab\r\ncd\r\nef^[2;2H^[J", "ab|c||"),
    "erases above": ("ab\r\ncd\r\nef^[2;1H^[1J", "| d|ef|"),
    "inserts and deletes cells": ("abcdef^[2G^[2@\r\nabcdef^[2G^[2P\r\nab\r^[4hx", "a  bcd|adef|xab|"),
    "inserts and deletes lines": ("1\r\n2\r\n3\r\n4^[2H^[L^[1H^[M", "|2|3|"),
    "scrolls a region": ("1\r\n2\r\n3\r\n4^[2;3r^[3H\nx", "1|3|x|4"),
    "scrolls a region back": ("1\r\n2\r\n3\r\n4^[2;3r^[2H^Mx", "1|x|2|4"),
    "counts from the region": ("^[2;3r^[?6h^[Ha^[9;2Hb", "|a| b|"),
    "returns from the alternate screen": ("ab^[?1049h^[3Hxyz^[?1049lc", "abc|||"),
    "saves the cursor": ("a^7^[3Hb^8c", "ac||b|"),
    "tabs": ("^[3G^H\r\ta\tb", "  a  b|||"),
    "wide characters wrap whole": ("abcde漢x", "abcde|漢x||"),
    "half a wide character goes": ("漢字^[2Gx", " x字|||"),
    "marks take no cell": ("e\u0301bcdef", "e\u0301bcdef|||"),
    "draws lines": ("^(0lqk^(Bq", "┌─┐q|||"),
    "repeats": ("a^[3b", "aaaa|||"),
    "drops titles, links and clipboards": ("a^]0;title\x07b^]52;c;eA==^\\c^Pdata^\\d", "abcd|||"),
    "skips what it does not know": ("a^[>4;2mb^[?25$pc^[2 qd^[" + "1;" * 999 + "He", "abcde|||"),
}


def evaluated(expression):
    script = f"{PRELUDE}\nconsole.log(JSON.stringify({expression}))".replace("^[", "\\x1b[")
    done = subprocess.run([NODE, "--input-type=module"], input=script, cwd=STATIC, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def screens():
    outputs = json.dumps([output.replace("^", "\x1b") for output, _ in CASES.values()])
    return dict(zip(CASES, evaluated(f"{outputs}.map((output) => text(shown(output).lines))"), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_screen(screens, case):
    assert screens[case] == CASES[case][1]


def test_colours():
    output = "^[1;31;104ma^[0;38;5;196;4mb^[0;48;2;1;2;3;3mc^[0;38:2::4:5:6md^[0;7me"
    styles = evaluated(f"shown('{output}').lines[0].map((cell) => styleOf(cell.pen, false))")
    assert [[value for value in style.values() if value] for style in styles] == [
        ["var(--ansi-1)", "var(--ansi-12)", "bold"],
        ["rgb(255,0,0)", "underline"],
        ["rgb(1,2,3)", "italic"],
        ["rgb(4,5,6)"],
        ["var(--terminal)", "var(--terminal-text)"],
        [],
    ]


def test_it_tells_where_the_cursor_is_and_never_the_title():
    assert evaluated("shown('^[2;3H^[6n^[21t').replies") == "\x1b[2;3R"


def test_keys_and_pastes():
    sent = """[["c", {ctrlKey: 1}], ["ArrowUp"], ["ArrowUp", {}, true], ["Delete", {shiftKey: 1}], ["a"]].map(
      ([key, held, applicationKeys]) =>
        forKey({key, shiftKey: 0, altKey: 0, ctrlKey: 0, getModifierState() {}, ...held}, {applicationKeys}))"""
    assert evaluated(sent) == ["\x03", "\x1b[A", "\x1bOA", "\x1b[3;2~", None]
    assert evaluated(r"forPaste('a\r\n^[201~b', {marksPastes: true})") == "\x1b[200~a\r[201~b\x1b[201~"


def test_no_output_breaks_it_or_makes_it_grow():
    fuzz = r"""(() => {
      let seed = 1;
      const below = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
      const pick = (choices) => choices[below(choices.length)];
      const number = () => pick(["", 0, 1, 2, 3, 4, 5, 6, 7, 38, 47, 1049, "9".repeat(40)]);
      const screen = shown("", 9, 5), parser = new Parser(screen);
      for (let round = 0; round < 200000; round++) {
        const command = `^[${pick(["", "", "?"])}${number()};${number()}${String.fromCharCode(64 + below(63))}`;
        parser.feed(pick([command, command, "a", "漢", "\u0301", "\n", "\t", "\b", "\x1b" + pick("78DEHM")]));
        if (!below(300)) screen.resize(2 + below(9), 1 + below(6));
        const { lines, rows, columns, x, y } = screen;
        const isWhole = (line) => line.length === columns && line.every(({ text }, at) =>
          text.length < 20 && (text[0] === "漢") === (line[at + 1]?.text === "")) && line[0].text;
        if (!(lines.length === rows && lines.every(isWhole) && lines[y]?.[x])) return `round ${round}: ${text(lines)}`;
      }
      parser.feed("\x1bc" + "\n".repeat(9999));
      return screen.scrollback.length;
    })()"""
    assert evaluated(fuzz) == 2000
