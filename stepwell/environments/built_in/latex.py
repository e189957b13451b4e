"""Rewrites a text so that math-verify takes each expression whole, and with its exact value."""

import re
import unicodedata
from collections.abc import Iterator

from stepwell.environments.built_in.numbers import EULER, PLAIN_CHARACTERS

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_COMMANDS = str.maketrans(
    {"π": r"\pi ", "√": r"\sqrt", "∞": r"\infty ", "±": r"\pm ", "\N{MULTIPLICATION SIGN}": r"\times ", "÷": r"\div "}
    | {"∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
    | {
        unicodedata.lookup(f"GREEK SMALL LETTER {name}"): f"\\{name} "
        for name in ("alpha", "beta", "gamma", "delta", "theta", "rho", "sigma", "tau", "phi", "omega")
    }
    | {"λ": r"\lambda "}
    | {
        each: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", each).split("\N{FRACTION SLASH}"))
        for each in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
    }
)
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])")
_PYTHON_POWER = re.compile(r"(?:(?<=[\d)])|(?<=(?<![A-Za-z])[a-z]))\*\*(-?\d++|[a-z]\b)")
_E_NOTATION = re.compile(r"(?<![\w.^])(\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d{1,3})(?!\w|\.\d)")
_TIMES_TEN = re.compile(r"(?<![\d.^_])(\d+)(?:\.(\d+))? *(?:\\times|\\cdot|[x*·]) *10 *\^ *(?:([-+]?\d+)|(?=[{(]))")
_DELIMITED = re.compile(
    r"(\$\$[^$]{1,2000}\$\$|(?<!\\)\$[^$\n]{1,500}\$|\\\[.{1,2000}?\\\]|\\\(.{1,500}?\\\))", re.DOTALL
)
_WITHOUT_SPACES = re.compile("[\u3000-\u9fff]+")
"""Chinese and Japanese text, which has no spaces. math-verify finds no number that touches a letter."""
_TEXT = r"\\(?:text|mbox|mathrm)\w{0,2} ?\{[^{}\n]*\}"
_WORD = re.compile(rf"(?:{_TEXT}|[!#-9<-~])+")
_NAME = re.compile(
    rf"{_TEXT}|\\(?:begin|end)\{{\w+\}}|\\[A-Za-z]+"
    r"|(?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln|exp|[xyz]{2,3}|[A-Z]{2,4}(?= ?[=}]))(?![A-Za-z])"
)
_NOT_MATH = re.compile(r"[A-Za-z]{2}|[$#@`]|[ap]\.m\b|<<")
_VARIABLE = "[a-fijnp-rt-z]"
"""The letters that are seldom units, as they are in 5m or 2L."""
_BEYOND_ARITHMETIC = re.compile(
    rf"\\(?!text|mbox|mathrm)[A-Za-z]|sqrt|\d ?pi|(?:sin|cos|tan|log|ln|exp) ?[(_]|[\d)]\^[{{-]|\d\(|\d ?{_VARIABLE}"
    rf"|{_VARIABLE}(?:\^| ?[-+*/] ?\d)|\d ?[-+*] ?{_VARIABLE}|^[(\[].*\d, .*[)\]]$"
)
_WANTS_MORE = re.compile(r"(?:[-+*/^=<>(\[{]|\\[A-Za-z]+|\\[,; ]?)\Z")
_CONTINUES = re.compile(r"[+*/^=<>)\]}{\\]|-(?!\d)|sqrt|pi\b|[nxyz](?:\^| ?[-+=]|\.?(?:\n|\Z))")
_SEPARATOR = re.compile(r"\b(?:and|or)\b")
_NOT_AN_EXPRESSION = re.compile(
    r"[A-Za-z]{2}|[^ -~]|[#@`]|[a-z]\.[a-z]\b"  # words, in any script
    r"|^[-\d.,]+[ /]?[ghklmsA-Z](?:$|[/^])"  # a unit
    r"|^\(?[A-E][).] |^[<>=]|[\"~?]|[-+*=:/<>]$"  # a label, or stray punctuation
)
_NO_SYMBOL = re.compile(r"(?<!\\)(?:\$|\\(?:[()\[\]]|(?:n|q?quad|blacksquare|qed)\b))")
_TIMES_AS_MUCH = re.compile(r"[\d.]+x (?:[a-z]{3,}er|more|less|as|the)\b")


def spellings(text: str) -> list[str]:
    """The text as LaTeX, or two readings if it holds the like of 2e-1.

    Powers of ten are made exact: 4.1 as a float times 10^18 is not 41 * 10^17.
    """
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)
    text = _PYTHON_POWER.sub(r"^{\1}", text.translate(PLAIN_CHARACTERS))
    text = re.sub(r"([√∛∜]) ?(\d+(?:\.\d+)?|[a-z])", r"\1{\2}", text).replace("√(", " sqrt(")
    text = _BOLD.sub(" ", re.sub(r"(?<=[\d*/])pi\b|(?<![\\\w])pi(?=[*/^])", "π", text).translate(_COMMANDS))
    as_numbers = _E_NOTATION.sub(r"\1\\times 10^{\2\3}", text)
    return [_TIMES_TEN.sub(_exactly, each) for each in ([as_numbers, text] if re.search(EULER, text) else [as_numbers])]


def delimited(prose: str) -> str:
    """Puts LaTeX delimiters around expressions. Without them, math-verify reads 2\\sqrt{7} or 2x as 2."""
    parts = _DELIMITED.split(_WITHOUT_SPACES.sub(r" \g<0> ", prose))
    parts[::2] = map(_with_delimiters, parts[::2])
    return "".join(parts)


def as_expression(line: str) -> str | None:
    """The line without its delimiters, if it is one expression or a list of them, and has no words."""
    line = _NO_SYMBOL.sub("", _BOLD.sub("", line)).strip().rstrip(".,; ")
    symbols = _SEPARATOR.sub(",", _NAME.sub("&", spellings(line)[0]))
    is_balanced = sum(map(symbols.count, "([{")) == sum(map(symbols.count, ")]}"))
    return line if re.search(r"[\w&]", symbols) and is_balanced and not _NOT_AN_EXPRESSION.search(symbols) else None


def _exactly(match: re.Match[str]) -> str:
    whole, decimals, exponent = match.groups()
    mantissa = f"\\frac{{{(whole + decimals).lstrip('0') or 0}}}{{1{'0' * len(decimals)}}}" if decimals else whole
    return f"{mantissa}\\times 10^" + (f"{{{exponent}}}" if exponent else "")


def _with_delimiters(text: str) -> str:
    pieces, end = [], 0
    for start, stop in _expressions(text):
        if _BEYOND_ARITHMETIC.search(expression := text[start:stop]) and not _TIMES_AS_MUCH.match(text, start):
            pieces += [text[end:start], f" \\({expression}\\) "]
            end = stop
    return "".join([*pieces, text[end:]])


def _expressions(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each run of symbols that operators or brackets hold together, within one line."""
    start, end, depth, previous = None, 0, 0, ""
    for word in _WORD.finditer(text):
        is_math = not _NOT_MATH.search(_NAME.sub(" ", word[0]))
        is_held = depth > 0 or _WANTS_MORE.search(previous[-20:]) or _CONTINUES.match(text, word.start())
        if start is not None and not (is_math and is_held and not text[end : word.start()].strip(" ")):
            yield _trimmed(text, start, end)
            start = None
        if is_math and (start is not None or word[0] not in ("-", "*", "=")):  # a bullet is no minus sign
            start, depth = (word.start(), 0) if start is None else (start, depth)
            end, previous = word.end(), word[0]
            depth += sum(map(previous.count, "([{")) - sum(map(previous.count, ")]}"))
    if start is not None:
        yield _trimmed(text, start, end)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    return start, start + len(text[start:end].rstrip(".,?"))
