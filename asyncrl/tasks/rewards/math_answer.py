"""The `math` reward is 1 if the response's final answer equals the reference, and otherwise 0."""

import re
from typing import Any

from asyncrl.tasks.rewards.final_answer import (
    NUMBER,
    after_thinking,
    is_bare,
    last_expression,
    stated_answer,
    without_unit,
    without_wrapping,
)
from asyncrl.tasks.rewards.numerals import in_plain_notation, read_number, with_exact_numerals

INFINITY = re.compile(r"(?<![\w\\])inf(?:inity)?\b|∞", re.IGNORECASE)
MAY_BE_EULERS = re.compile(r"(?<=\d)e(?=[-+]\d(?!\d))")  # 2e+1 is 20, or twice e plus one
ONE_EXPRESSION = re.compile(r"[^=:\n]{1,300}")
CHOICE = re.compile(r"(?:\\(?:text|math)\w*\{)?\(?([A-J])(?:[).:]|\}?\Z)")  # as in "(B) 42"
COMPARISON = re.compile(r"[<>≤≥≠]|\\[lgn]eq?\b|\\infty")
ARITHMETIC = re.compile(r"(?:[-+*/x\d .,()$]|\\(?:times|cdot|div))+")
OPERATOR = re.compile(r"[\d)] *[-+*/x\\]")
CONTROL_TOKEN = re.compile(r"<\|[^|<>]*\|>")
COMPARED_DIGITS = 400  # math-verify takes a smaller difference between two formulas for none


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """Return 1 if the final answer equals the reference, or any of a list of them, and else 0."""
    references = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    response = in_plain_notation(CONTROL_TOKEN.sub(" ", after_thinking(solution_str)))
    return float(any(_is_correct(response, expected_answer(each)) for each in references))


def expected_answer(reference: Any) -> str:
    """Return the answer that a reference holds. A worked solution marks it as a response would."""
    text = in_plain_notation(after_thinking(str(reference)))
    stated = stated_answer(text)
    return without_wrapping(stated.text if stated and stated.text else text)


def _is_correct(response: str, expected: str) -> bool:
    stated = stated_answer(response)
    given = without_wrapping(response if stated is None else stated.text)
    if not given or given == expected:
        return bool(given)
    if not (stated and stated.is_boxed) and _is_unworked(given, expected):
        return False
    if stated is None:
        if is_bare(given) and ONE_EXPRESSION.fullmatch(given) and _are_equal(given, expected):
            return True
        return _is_in_prose(given, expected)
    if " or " not in given and (choice := CHOICE.match(given)) and choice[1] == expected:
        return True
    # A unit may be left out of the reference. 25% equals both 25 and 0.25.
    if any(_are_equal(form, expected) for form in dict.fromkeys([without_unit(given), given])):
        return True
    if stated.is_boxed or " or " in given:  # two guesses are not the last of them
        return False
    # Bare mathematics is one answer as a whole, unless it is a single number with trimmings.
    is_one_number = len(NUMBER.findall(given)) == 1 and not COMPARISON.search(given)
    return (is_one_number or not is_bare(given)) and _is_in_prose(given, expected)


def _is_in_prose(text: str, expected: str) -> bool:
    """Compare the last formula of a sentence or a calculation with the expected answer."""
    candidates = [last_expression(text)]
    if read_number(expected) is None:  # then the answer need not have a digit
        from math_verify import parse

        candidates += [found for found in parse(text) if isinstance(found, str)]
    return any(_are_equal(x, expected) for x in candidates if x and not _is_unworked(x, expected))


def _is_unworked(given: str, expected: str) -> bool:
    """Return whether the text is a sum that was never worked out, as when it repeats a question."""
    number = read_number(expected)
    if number is None or not (ARITHMETIC.fullmatch(given) and OPERATOR.search(given)):
        return False
    is_division = " / " in given and number.value.denominator == 1
    return is_division or read_number(given) is None


def _are_equal(given: str, expected: str) -> bool:
    ours, theirs = read_number(given), read_number(expected)
    if ours is not None and theirs is not None:
        return ours.equals(theirs)
    return _are_equal_formulas(given, expected)


def _are_equal_formulas(given: str, expected: str) -> bool:
    from math_verify import parse, verify  # takes a second, and plain numbers do not need it

    def readings(text: str) -> list[Any]:
        text = INFINITY.sub(r"\\infty ", text)
        forms = dict.fromkeys([text, MAY_BE_EULERS.sub(r" e ", text)])
        return [x for form in forms for x in parse(f"\\boxed{{{with_exact_numerals(form)}}}")]

    return bool(verify(readings(expected), readings(given), numeric_precision=COMPARED_DIGITS))
