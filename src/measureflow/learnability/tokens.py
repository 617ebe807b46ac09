"""Splitting typed or pasted mathematics into tokens, each of which remembers its place."""

import re
import unicodedata
from typing import Literal, NamedTuple

from measureflow.errors import InputError
from measureflow.learnability.limits import MAX_TOKENS, TooLargeError


class Token(NamedTuple):
    kind: Literal["number", "variable", "hermite", "symbol", "end"]
    text: str
    start: int
    end: int


class PlacedError(Exception):
    """What is wrong with the characters from ``start`` to ``end``."""

    def __init__(self, message: str, start: int, end: int) -> None:
        self.message, self.start, self.end = message, start, end

    def explain(self, text: str, kind: type[InputError] = InputError) -> InputError:
        left = max(0, self.start - 40)
        before = ("..." if left else "") + text[left : self.start]
        after = text[self.start : self.start + 36] + ("..." if text[self.start + 36 :] else "")
        line = "".join(c if c.isprintable() else " " for c in before + after)
        marks = " " * len(before) + "^" * max(1, min(self.end - self.start, 36))
        return kind(f"{self.message}\n  {line}\n  {marks}")


_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻"
_SUBSCRIPTS = "₀₁₂₃₄₅₆₇₈₉"
_VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
# Each character maps to one character, so that places stay where the user sees them.
_PLAIN = str.maketrans(
    dict.fromkeys("−‐‑‒–—﹣", "-")
    | dict.fromkeys("×·⋅∗∙•", "*")
    | dict.fromkeys("÷⁄∕", "/")
    | dict.fromkeys("$\u200b\u2060\u2062\ufeff", " ")
    | {"ˆ": "^"}
)
_LETTER = rf"[^\W\d_{_SUPERSCRIPTS}{_SUBSCRIPTS}{_VULGAR}]"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|\\(?:left|right|[,;!\ ]))
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<name>(?P<letters>{_LETTER}+)
        (?P<index>_?[0-9]+|_\{{\s*[0-9]+\s*\}}|\[[0-9]+\]|[{_SUBSCRIPTS}]+)?)
    |(?P<power>\*\*)|(?P<times>\\cdot|\\times)|(?P<fraction>\\[dt]?frac)
    |(?P<symbol>[-+*/^()\[\]{{}}])
    |(?P<superscript>[{_SUPERSCRIPTS}]+)|(?P<vulgar>[{_VULGAR}])""",
    re.VERBOSE,
)
_DEFINITION = re.compile(rf"[\s$]*{_LETTER}[\w^*{{}}]{{0,12}}\s*(\([\w\s,.…{{}}]*\)\s*)?:?=(?!=)")
_OPENS = re.compile(r"\s*(\\left)?[(\[]")
_FUNCTIONS = re.compile(
    r"(a|arc)?(sin|cos|tan|sec|csc|cot)h?|exp|ln|log|sqrt|cbrt|abs|erf|relu|sign|sgn|max|min|sum"
    r"|sigmoid|softplus",
    re.IGNORECASE,
)
_CONSTANTS = {"pi", "π", "tau", "phi", "inf", "infinity", "oo", "nan"}
_NEIGHBOURS = ("abcde", "pqrst", "tuvwxyz")
_SPELLED = {"power": "^", "times": "*", "fraction": "frac"}
_HINTS = {
    ",": "Write decimals with a point (0.5), and no separators in a number.",
    "√": "Coefficients must be rational: write a fraction or a decimal.",
    "=": "Give only the polynomial, with no equation.",
    "_": "An index is a whole number, as in z_1.",
    "\\": r"Of LaTeX, only \cdot, \times, \frac, \left and \right are read.",
    ".": "Write every term out, and give a number at most one decimal point.",
}


def tokenise(text: str) -> list[Token]:
    """The tokens of ``text``, without a leading ``h(z) =``."""
    if not text.isascii():
        text = "".join(map(_plain_character, text.translate(_PLAIN)))
    text = text.replace("$", " ")
    definition = _DEFINITION.match(text)
    place, tokens = definition.end() if definition else 0, []
    calls: list[Token] = []
    while place < len(text):
        match = _TOKEN.match(text, place)
        if match is None:
            hint = _HINTS.get(text[place], "Use numbers, variables, + - * / ^ and brackets.")
            raise PlacedError(f"{text[place]!r} cannot stand here. {hint}", place, place + 1)
        kind, (start, place) = match.lastgroup, match.span()
        if kind == "name":
            tokens += _name(match)
            if tokens[-1].kind == "variable" and _OPENS.match(text, place):
                calls.append(tokens[-1])
        elif kind == "number":
            if text.startswith(".", place):
                raise PlacedError("This number has two decimal points.", start, place + 1)
            tokens.append(Token("number", match[0], start, place))
        elif kind in ("superscript", "vulgar"):
            plain = unicodedata.normalize("NFKC", match[0]).translate(_PLAIN)
            for part in re.findall(
                r"[0-9]+|.", f"({plain})" if kind == "vulgar" else f"^({plain})"
            ):
                tokens.append(Token("number" if part.isdigit() else "symbol", part, start, place))
            if kind == "vulgar" and text[start - 1 : start].isdigit():
                raise PlacedError("Write a mixed number as a fraction, such as 3/2.", start, place)
        elif kind != "space":
            tokens.append(Token("symbol", _SPELLED.get(str(kind), match[0]), start, place))
        if len(tokens) > MAX_TOKENS:
            raise TooLargeError(
                f"The text has more than {MAX_TOKENS:,} numbers, variables and operators, which is "
                "the limit. Write it with brackets, not multiplied out."
            )
    _refuse_doubtful_names([token for token in tokens if token.kind == "variable"], calls)
    return [*tokens, Token("end", "", len(text), len(text))]


def _plain_character(character: str) -> str:
    """Mathematical italics and full-width forms as ordinary characters."""
    styled = unicodedata.decomposition(character).startswith(("<font>", "<wide>"))
    return unicodedata.normalize("NFKC", character)[0] if styled else character


def _name(match: re.Match[str]) -> list[Token]:
    """A run of letters is a product: ``xy`` is ``x*y``, and ``xHe2`` is ``x*He2``."""
    letters, (start, end) = match["letters"], match.span()
    index = re.sub(r"\D", "", unicodedata.normalize("NFKC", match["index"] or ""))
    if len(index) > 9:
        raise PlacedError("This index is too long; the limit is 9 digits.", start, end)
    index = index and str(int(index))
    opens = _OPENS.match(match.string, end)
    if letters.lower().endswith("he") and index:
        factors, last = letters[:-2], Token("hermite", index, start + len(letters) - 2, end)
    elif letters.lower() == "he":
        raise PlacedError("A Hermite polynomial needs its order, as in He3(z1).", start, end)
    else:
        factors = letters[:-1]
        last = Token("variable", letters[-1] + index, start + len(factors), end)
    if letters.lower() in _CONSTANTS:
        raise PlacedError(_not_rational(letters), start, end)
    run = factors if last.kind == "hermite" else letters
    is_word = len(run) > 2 and not any(set(run.lower()) <= set(group) for group in _NEIGHBOURS)
    if _FUNCTIONS.fullmatch(run) or (is_word and opens):
        raise PlacedError(_not_a_function(letters[:40]), start, end)
    if is_word:
        raise PlacedError(
            f"{letters[:40]!r} is not a variable. A variable is one letter with an optional "
            "index, such as x or z1; put * between letters that you mean to multiply.",
            start,
            end,
        )
    return [*(Token("variable", c, start + i, start + i + 1) for i, c in enumerate(factors)), last]


def _refuse_doubtful_names(variables: list[Token], calls: list[Token]) -> None:
    """Refuse what is more likely a function, a constant or a slip than one more variable."""
    plain = {token.text[0] for token in set(variables) - set(calls)}
    for token in calls:
        if token.text[0] not in plain | set("abcuvwxyzXYZ"):
            raise PlacedError(_not_a_function(token.text), token.start, token.end)
    first_seen = {token.text: token for token in reversed(variables)}
    for name, token in first_seen.items():
        if name in ("e", "E", "i", "I", "j") and not any(
            chr(ord(name) + offset) in first_seen for offset in (-1, 1)
        ):
            advice = f"{_not_rational(name)} If it is a variable, call it {name}1."
            raise PlacedError(advice, token.start, token.end)
        if name != name.lower() and name.lower() in first_seen:
            advice = f"Both {name} and {name.lower()} appear. Use one case, or another letter."
            raise PlacedError(advice, token.start, token.end)


def _not_rational(name: str) -> str:
    return f"{name!r} is not a rational number. Write a fraction or a decimal in its place."


def _not_a_function(name: str) -> str:
    return (
        f"{name!r} is a function, and a polynomial has none but the Hermite polynomials He0, "
        "He1, ... Write it out with rational coefficients, or put * before a bracket to multiply."
    )
