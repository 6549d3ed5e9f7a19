"""This module finds the final answer in a response, or in a worked solution."""

import re
from typing import NamedTuple

from asyncrl.tasks.rewards.numerals import DECIMAL, POWER_OF_TEN, TIMES

# A minus is a sign only where it cannot be a subtraction.
SIGN = r"(?:(?<![A-Za-z\d)}])-)?"
NUMBER = re.compile(rf"{SIGN}{DECIMAL}(?:[eE][-+]?\d+|{TIMES}{POWER_OF_TEN}|/\d+)?")
# This finds `#### n`, but not a numbered heading. Mathematics after the number belongs to it.
HASHES = re.compile(
    rf"####\s*\$?((?>{NUMBER.pattern})(?:[\\^*+(a-z][^\n$]*)?+|-?\\[a-z][^\n$]*+)(?![.):] +\S)"
)
BOX = re.compile(r"\\(?:boxed|fbox) *\{")
# "Check the answer:" is no answer line, so only a few words may stand before the label.
LABEL = r"(?i:(?:^|(?<=[.,:] )|(?<=[*_\"#]))[ #]{0,8}(?:(?:so|the|my|correct) ){0,3}|final )"
ANSWER_LINE = re.compile(
    rf"(?:{LABEL}(?i:answer)[*_\" ]*:|^#+ *(?i:(?:final )?answer)$|^A:(?=.*\Z)|答案[:\uff1a])"
    r"[*_\s]*(?=(.*))",
    re.MULTILINE,
)
ANSWER_IS = re.compile(
    r"\banswer is[:*_\s]*((?:[A-J]\. )?(?:(?!\. |answer is).)+)\Z", re.IGNORECASE
)
THINKING = re.compile(r"</?think>|\[/?THINK\]")

# A dollar sign that is followed by a digit cannot close a formula, since it starts a price.
DELIMITED = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\s\\])\$(?!\d)"
    r"|\\\(((?:(?!\\\().)+?)\\\)|\\\[((?:(?!\\\[).)+?)\\\]",
    re.DOTALL,
)
LETTER = r"(?<![A-Za-z])[A-Za-z](?![A-Za-z])"
BRACES = r"\{(?:[^{}\"]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
BRACKETS = rf"(?<![A-Za-z]{{2}})\((?:[^()A-Za-z]|{LETTER})*\)"
TERM = rf"(?:{NUMBER.pattern}| *\\(?!times|cdot|approx)[a-z]+|{BRACES}|{BRACKETS}|{LETTER}|\^-?)"
PRODUCT = rf"{TERM}(?:(?:_(?=[\d{{]))?{TERM})*"
FORMULA = re.compile(rf"{SIGN}{PRODUCT}(?: *(?:[-+*/]|\\times|\\cdot) *{PRODUCT})*")
LATEX_WORDS = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end) *\{[^{}]*\}|\\[A-Za-z]+")
# Two Latin letters may be a product, so they are a word only if no operator follows them.
WORD = re.compile(
    r"\b(?!(?:sqrt|sin|cos|tan|log|ln|exp|inf)\b)[A-Za-z]{2}(?:[A-Za-z]| +[\w${(])"
    r"|[^\W\d_A-Za-z\u0370-\u03ff]"  # a letter that is neither Latin nor Greek
)
UNIT_WORD = r"(?!(?:or|and|pi)\b)(?:[A-Za-z]{2,}|[ghmsACJKLNVW])(?:/[a-z]+)?(?:\^\{?-?\d\}?)?"
UNIT = rf" *(?:\\?%|°[CF]?|[^\x00-\u2fff\d]+)|(?: +{UNIT_WORD}){{1,3}}"
WITH_UNIT = re.compile(rf"(?:\\?\$|[€£¥])?({NUMBER.pattern})(?:{UNIT})")
UNITS_EXPONENT = re.compile(r"(?<=\d)( +(?:[ckm]?m|ft|in|units?|m/s))\^\{?\d\}?")
NEARBY = 300  # A formula reaches at most this many characters from its last number.


class StatedAnswer(NamedTuple):
    """A stated answer is one that its text marks as the final one."""

    text: str
    is_boxed: bool = False  # A box holds the answer and nothing else. Other marks may hold prose.


def after_thinking(text: str) -> str:
    """Return what follows the model's thinking, which is nothing if the thinking never ends."""
    tags = list(THINKING.finditer(text))
    if not tags:
        return text
    return text[tags[-1].end() :] if "/" in tags[-1][0] else ""


def stated_answer(text: str) -> StatedAnswer | None:
    """Return the answer in the last box, answer tags, `#### n` or answer line, or else None.

    A last box or tag that is left open states an empty answer, since it was cut off.
    """
    text = text.strip()
    opening = text.rfind("<answer>")
    if opening < 0:
        return _last_mark(text, takes_sentences=True)
    inside, closing, after = text[opening + len("<answer>") :].partition("</answer>")
    if not closing:
        return _last_mark(inside, takes_sentences=False) or StatedAnswer("")
    return _last_mark(after, takes_sentences=False) or _answer_in(inside.strip())


def last_expression(text: str) -> str | None:
    """Return the text's last number, together with any formula that it is a part of."""
    text = UNITS_EXPONENT.sub(r"\1", text)
    numbers = list(NUMBER.finditer(text))
    if not numbers:
        return None
    start = max(0, numbers[-1].start() - NEARBY)
    near, place = text[start : numbers[-1].end() + NEARBY], numbers[-1].end() - start
    for formula in DELIMITED.finditer(near):
        inside = formula[formula.lastindex or 0]
        if formula.start() < place <= formula.end() and is_bare(inside) and "{align" not in inside:
            sides = [side for side in re.split(r"=|\\approx", inside) if NUMBER.search(side)]
            return "".join(sides[-1:]).strip().rstrip(".,")
    around = (found[0] for found in FORMULA.finditer(near) if found.start() < place <= found.end())
    return next(around, numbers[-1][0]).strip()


def is_bare(text: str) -> bool:
    """Return whether the text is mathematics alone, with no words around it."""
    return not WORD.search(LATEX_WORDS.sub(" ", text))


def without_wrapping(text: str) -> str:
    """Remove the full stop, the bold print and the delimiters from around an answer."""
    text = text.strip().removesuffix(".").strip("*_` ").removesuffix(".")
    if formula := DELIMITED.fullmatch(text):
        return formula[formula.lastindex or 0].strip().removesuffix(".")
    return text


def without_unit(text: str) -> str:
    """Return the number of a text that is a number with its unit, and any other text as it is."""
    return found[1] if (found := WITH_UNIT.fullmatch(text)) else text


def _last_mark(text: str, takes_sentences: bool) -> StatedAnswer | None:
    """Return what the last mark holds.

    An answer line with a sentence or a calculation counts only as the text's last line, since a
    model may also begin its reasoning with "Answer:".
    """
    marks = [(found.start(), StatedAnswer(found[1])) for found in HASHES.finditer(text)]
    for box in _last(BOX, text):
        marks.append((box.start(), StatedAnswer(_up_to_closing_brace(text, box.end()), True)))
    for line in _last(ANSWER_LINE, text):
        if any(place > line.start() for place, _ in marks):
            continue
        said = without_wrapping(line[1])
        is_one_value = is_bare(without_unit(said)) and not re.search(r"\d.*=|:$", said)
        if is_one_value and re.search(r"\d" if marks else r"[^\W_]", said):
            return StatedAnswer(said)
        if takes_sentences and not marks and line.end(1) == len(text):
            return _answer_in(said)
    if marks:
        return max(marks)[1]
    if takes_sentences and (sentence := ANSWER_IS.search(text[-NEARBY:])):
        return _answer_in(sentence[1])
    return None


def _answer_in(text: str) -> StatedAnswer:
    """Return the answer in a stretch of text that is known to hold it."""
    return _last_mark(text, takes_sentences=True) or StatedAnswer(without_wrapping(text))


def _last(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    return list(pattern.finditer(text))[-1:]


def _up_to_closing_brace(text: str, start: int) -> str:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip()
    return ""
