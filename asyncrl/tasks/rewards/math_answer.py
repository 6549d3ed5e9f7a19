"""The `math` reward is 1 if the response's final answer equals the reference, and otherwise 0."""

import re
from fractions import Fraction
from typing import Any

# A minus is a sign only where it cannot be a subtraction.
NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/\d+)?"
)
# This finds `#### n`, but not a numbered heading. Mathematics after the number belongs to it.
HASHES = re.compile(rf"####\s*\$?((?>{NUMBER.pattern})(?:[\\^*+(a-z][^\n$]*)?+)(?![.):] +\S)")
INSIDE_A_FORMULA = re.compile(r"(\^|_|\\sqrt)\{?\d+\}?\D*\Z|\d *\\(pi|sqrt)\D*\Z")
BEFORE_STATED_ANSWER = re.compile(r"\A.*^(?:A|Answer): *(?=[^\n]+\Z)", re.DOTALL | re.MULTILINE)
SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?(E[-+]?\d{1,3}|e[-+]\d{2,3})")  # not 2e+1, with Euler's e
SPACED = re.compile(r"-?\d{1,3}(\s\d{3})+(\.\d+)?")
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """Return 1 if the final answer equals the reference, or any of a list of them, and else 0."""
    references = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    response = _plain(solution_str)
    return float(any(_is_correct(response, _plain(str(reference))) for reference in references))


def _plain(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")


def _is_correct(response: str, reference: str) -> bool:
    expected = _marked_answer(reference) or BEFORE_STATED_ANSWER.sub("", reference.strip())
    expected_number = _as_reference_number(expected)
    given = _marked_answer(response)
    if given is None and expected_number is not None and not INSIDE_A_FORMULA.search(response):
        numbers = NUMBER.findall(LATEX_FRACTION.sub(r"\1/\2", response))
        return bool(numbers) and _as_number(numbers[-1]) == expected_number
    if given is not None and expected_number is not None and _as_number(given) == expected_number:
        return True

    from math_verify import parse, verify  # takes a second, and plain numbers do not need it

    target = response if given is None else f"\\boxed{{{given}}}"
    return bool(verify(parse(f"\\boxed{{{expected}}}"), parse(target)))


def _marked_answer(text: str) -> str | None:
    """Return what the last `#### n` or `\\boxed{}` holds, whichever comes later."""
    hashes = list(HASHES.finditer(text))
    box = text.rfind("\\boxed{")
    if hashes and hashes[-1].start() > box:
        return hashes[-1][1]
    if box < 0:
        return None
    start, depth = box + len("\\boxed{"), 1
    for end in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if depth == 0:
            return text[start:end].strip()
    return None


def _as_reference_number(text: str) -> Fraction | None:
    """Read a reference as a number, also in the forms 1e-05, 5.25E+00 and 1 200."""
    if SCIENTIFIC.fullmatch(text):
        return Fraction(text)
    return _as_number(",".join(text.split()) if SPACED.fullmatch(text) else text)


def _as_number(text: str) -> Fraction | None:
    if not NUMBER.fullmatch(text):
        return None
    try:
        return Fraction(text.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return None
