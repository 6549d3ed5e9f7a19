"""This module reads the value of a number as people and models write it, at any magnitude."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
POWER_OF_TEN = (
    r"10 *(?:\^|\*\*) *(?:\{ *[-+]? *\d{1,3} *\}|\( *[-+]?\d{1,3} *\)|[-+]?\d{1,3}(?!\d))"
)
TIMES = r" *(?:\\times|\\cdot|[x*]) *"
UNSIGNED = rf"(?P<digits>{DECIMAL})(?P<scale>\.?[eE][-+]?\d{{1,3}}(?!\d)|{TIMES}{POWER_OF_TEN})?"
NUMERAL = re.compile(UNSIGNED)
SIGNED = re.compile(rf"(?P<sign>[-+]?) *(?:{UNSIGNED}|(?P<power>{POWER_OF_TEN}))")
QUOTIENT = re.compile(r"([-+]?)\\[dt]?frac\{([^{}]+)\}\{([^{}]+)\}|()([^/]+)/([^/x*\\^]+)")
THOUSANDS_MARK = re.compile(r"(?<=\d)(?:,\\! *|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
UPRIGHT_E = re.compile(r"(?<=\d)\\(?:text|mathrm)\{[eE]\}(?:\{([-+]?\d+)\}|([-+]?\d+))")
PERCENT = re.compile(r" *\\?%")
SPACED = re.compile(r"-?\d{1,3}(\s\d{3})+(\.\d+)?")

NUMBER_WORDS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
NUMBER_WORD = re.compile(r"(?<=\d) *(?:({0})\b|\\text\{{ *({0})\}})".format("|".join(NUMBER_WORDS)))
SUPERSCRIPTS = "⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹"
SPELLINGS = {
    "\N{MINUS SIGN}": "-",
    "\N{MULTIPLICATION SIGN}": "\\times ",
    "\N{MIDDLE DOT}": "\\cdot ",
    "\N{DOT OPERATOR}": "\\cdot ",
    "\N{GREEK SMALL LETTER PI}": "\\pi ",
    "{,}": ",",
}

# A decimal with fewer digits than these is taken to mean its exact value, and not a rounded one.
ROUNDED_PLACES, ROUNDED_DIGITS = 6, 5
LONGEST_NUMERAL = 1000  # Python refuses to print a whole number of several thousand digits.


@dataclass(frozen=True)
class Number:
    """A number has a value, and a tolerance if it was written as a rounded decimal."""

    value: Fraction
    tolerance: Fraction = Fraction(0)

    def equals(self, other: "Number") -> bool:
        gap = abs(self.value - other.value)
        return gap == 0 or gap < max(self.tolerance, other.tolerance)


def in_plain_notation(text: str) -> str:
    """Give each sign that has several spellings one of them, such as ^{-5} for a superscript."""
    for spelling, plain in SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = THOUSANDS_MARK.sub(",", text)
    text = NUMBER_WORD.sub(
        lambda found: rf" \times 10^{{{NUMBER_WORDS[found[1] or found[2]]}}}", text
    )
    text = re.sub(r"√ *(?:([\d.]*\d|[a-z])|\(([^()]*)\))", r"\\sqrt{\1\2}", text)
    text = re.sub(r"(?<![A-Za-z\\])pi\b", r"\\pi ", text)
    text = re.sub(r"-\\?\$(?=\d)", "-", text)
    lowered = str.maketrans(SUPERSCRIPTS, "+-0123456789")
    text = re.sub(f"[{SUPERSCRIPTS}]+", lambda found: f"^{{{found[0].translate(lowered)}}}", text)
    return UPRIGHT_E.sub(lambda found: f"e{found[1] or found[2]}", text)


def read_number(text: str) -> Number | None:
    """Return the number that the whole text is, as a decimal, a power of ten or a fraction."""
    if parts := QUOTIENT.fullmatch(text):
        sign, above, below = [part for part in parts.groups() if part is not None]
        top, bottom = _read_decimal(above.strip()), _read_decimal(below.strip())
        if top is None or bottom is None or bottom.value == 0:
            return None
        return Number(top.value / bottom.value * (-1 if sign == "-" else 1))
    return _read_decimal(text)


def with_exact_numerals(formula: str) -> str:
    """Write a formula's decimals as fractions, since math-verify rounds them to six places.

    A rounded decimal of ordinary size stays as it is, so that 1.414214 still stands for a root.
    """

    def exact(numeral: re.Match[str]) -> str:
        number = _read_decimal(numeral[0]) if len(numeral[0]) < LONGEST_NUMERAL else None
        is_whole = not numeral["scale"] and "." not in numeral[0]
        if number is None or is_whole or PERCENT.match(formula, numeral.end()):
            return numeral[0]
        if number.tolerance and number.value >= Fraction(1, 100):
            return numeral[0]
        return rf"(\frac{{{number.value.numerator}}}{{{number.value.denominator}}})"

    return NUMERAL.sub(exact, formula)


def _read_decimal(text: str) -> Number | None:
    parts = SIGNED.fullmatch(",".join(text.split()) if SPACED.fullmatch(text) else text)
    if parts is None:
        return None
    digits = Decimal((parts["digits"] or "1").replace(",", ""))
    scale = re.search(r"([-+]?) *(\d+)\W*\Z", parts["scale"] or parts["power"] or "0")
    assert scale is not None
    factor = Fraction(10) ** int(scale[1] + scale[2])
    value = Fraction(digits) * factor * (-1 if parts["sign"] == "-" else 1)
    places = -int(digits.as_tuple().exponent)
    if places < ROUNDED_PLACES or len(digits.as_tuple().digits) < ROUNDED_DIGITS:
        return Number(value)
    # The second term forgives the last digits of a float, as in 0.30000000000000004.
    return Number(value, max(factor / 10**places, abs(value) / 10**14))
