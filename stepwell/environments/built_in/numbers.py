"""Reads a number as people, JSON writers and spreadsheets in any locale write it."""

import re
import struct
from decimal import Context, Decimal
from typing import Literal, NamedTuple

DecimalMark = Literal[".", ","] | None

PLAIN_CHARACTERS = str.maketrans(
    {chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)}  # full-width forms
    | dict.fromkeys("\N{MINUS SIGN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | dict.fromkeys("\N{LEFT-TO-RIGHT MARK}\N{RIGHT-TO-LEFT MARK}\N{ARABIC LETTER MARK}", "")
    | {
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{ARABIC DECIMAL SEPARATOR}": ".",
        "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    }
)
_MAX_LENGTH = 400
_EXACT = Context(prec=4 * _MAX_LENGTH)
_CURRENCY = (
    r"(?:(?i:R|US|CA?|AU?|HK|NT)?\\?\$|[€£¥₹₽₩₺₪₫฿₴円元원]|(?:kr|Fr|Rs|руб|лв)\.?|zł|Kč|Ft|lei|грн|TL|Rp"  # noqa: RUF001
    r"|(?i:CHF|EUR|USD|GBP|SEK|NOK|DKK|PLN|CZK|JPY|CNY|INR|BRL))"
)
_NUMBER = re.compile(
    rf"(?P<sign>[-+\N{{EN DASH}}]?) ?{_CURRENCY}? ?(?P<inner_sign>-?)(?P<digits>\.?\d(?:[\d.,' ]*\d)?)"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|[x*·\N{MULTIPLICATION SIGN}]) ?10 ?\^ ?)"
    r"(?P<exponent>[-+]?\d{1,3}|\{ ?[-+]?\d{1,3} ?\}|\([-+]?\d{1,3}\)))?"
    rf"(?P<trailing_sign>-?) ?{_CURRENCY}?(?P<unit> ?\\?%| [^\W\d_][^\d\\$]*?)?\.?"
)
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ])\d{3}(?:\2\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(?P<decimals>\d+))?"),
    ",": re.compile(r"(\d+|[1-9]\d{0,2}([.' ])\d{3}(?:\2\d{3})*)(?:,(?P<decimals>\d+))?"),
}
_TWO_NUMBERS = re.compile(r"-?\d+,(?:0|[1-9]\d*)\.?")
EULER = r"(?<![\w.])\d+e[-+][1-9](?![\d])"
"""Matches text such as 2e-1, which is 0.2 to a program and twice Euler's number less 1 in a book."""


class Number(NamedTuple):
    value: Decimal
    unit: str
    marks: str
    """The decimal marks under which the text is a number. 12 is the same under both, and 1,234 is ambiguous."""
    is_ambiguous: bool
    may_be_an_expression: bool
    """Whether the text has another reading: 1,2 may be two numbers."""

    def equals(self, given: Decimal) -> bool:
        """Exact equality, apart from binary float noise and from rounding to six or more decimals and digits."""
        value = self.value
        if len(value.normalize(_EXACT).as_tuple().digits) >= 15 and (value != int(value) or _places(value) < 0):
            is_single = abs(value) < 1e38 and struct.unpack("f", struct.pack("f", value))[0] == float(value)
            if abs(given - value) <= abs(value) * Decimal("6e-8" if is_single else "1e-13"):
                return True
        short, long = sorted((value, given), key=_places)
        is_precise = _places(short) >= 6 and len(short.as_tuple().digits) >= 6
        return value == given or (is_precise and abs(long - short) * 2 <= Decimal(1).scaleb(-_places(short)))

    def is_written_as(self, text: str, decimal_mark: DecimalMark) -> bool:
        """Whether a model's `text` is this number. A model may write a decimal point whatever mark the data has."""
        readings = [read_number(text, mark) for mark in {None, decimal_mark if decimal_mark == "," else None}]
        return any(each and each.unit == self.unit and self.equals(each.value) for each in readings)


def read_number(text: str, decimal_mark: DecimalMark = None) -> Number | None:
    """`decimal_mark` settles what can be read in two ways, such as 1,234. None takes that comma for thousands."""
    if len(text) > _MAX_LENGTH:
        return None
    text = text.translate(PLAIN_CHARACTERS).replace("{,}", ",").replace("\\!", "").replace("\\,", " ").strip()
    is_latex = text.startswith("$") and text.endswith("$")  # in which letters are variables, as in $2 k$
    if not (match := _NUMBER.fullmatch(text)) or (is_latex and text.rstrip("$ ")[-1].isalpha()):
        return None
    signs = [sign for sign in match.group("sign", "inner_sign", "trailing_sign") if sign]
    exponent = int((match["exponent"] or "0").strip("{}() "))
    values = {}
    for mark, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(match["digits"]):
            whole, minus = re.sub(r"\D", "", digits[1]), "-" * (signs not in ([], ["+"]))
            values[mark] = Decimal(f"{minus}0{whole}.{digits['decimals'] or ''}e{exponent}")
    is_two_numbers = "." not in values and decimal_mark != "," and bool(_TWO_NUMBERS.fullmatch(text))
    if not values or len(signs) > 1 or (is_two_numbers and decimal_mark == "."):
        return None
    if match["exponent"] and len(values) == 2:  # no one groups the thousands of 1,234E+05
        values = {mark: value for mark, value in values.items() if mark in match["digits"]} or values
    return Number(
        value=values.get(decimal_mark or ".", next(iter(values.values()))),
        unit=(match["unit"] or "").strip().replace("\\", ""),
        marks="".join(values),
        is_ambiguous=len(set(values.values())) > 1,
        may_be_an_expression=is_two_numbers or bool(re.search(EULER, text)),
    )


def _places(value: Decimal) -> int:
    return -int(value.as_tuple().exponent)
