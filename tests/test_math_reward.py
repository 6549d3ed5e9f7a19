"""The `math` reward finds a response's final answer, and compares it by value."""

import json
import random
from decimal import Decimal

import pytest

from asyncrl.tasks.rewards.math_answer import compute_score
from tests.conftest import shared_data

RIGHT = [
    # These responses differ in where the answer stands.
    ("<answer>\\frac{\\sqrt{5}}{3}</answer>", "\\frac{\\sqrt{5}}{3}"),
    ("<answer>\n$2\\pi$.\n</answer> That took 3 steps.", "2\\pi"),
    ("<answer>So it is \\boxed{4}, by step 2</answer>", "4"),
    ("<answer>She has 4 apples left.</answer> Step 9", "4"),
    ("I will use <answer> tags.\n<answer>4</answer>", "4"),
    ("<answer>3</answer> No: \\boxed{4}", "4"),
    ("<think>perhaps \\boxed{3}? no</think><answer>4</answer>", "4"),
    ("perhaps \\boxed{3}? no</think>\n\nIt is 4.", "4"),
    ("[THINK]\\boxed{3}[/THINK]4<|reserved_12|>", "4"),
    ("Answer: y^3-2", "y^3-2"),
    ("Answer: \\frac{-3}{4}", "-3/4"),
    ("So.\n**Final Answer:** $(1, -5)$", "(1,-5)"),
    ("### Final Answer\n\\sqrt{8}", "2\\sqrt{2}"),
    ("Answer: 72 clips\nThat took 3 steps.", "72"),
    ("Answer: Start with the 48 clips of April.\nWith May, that makes 72.", "72"),
    ("Answer: 48 + 24 = 72", "72"),
    ("Answer: x = 5\nCheck: 2 * 5 = 10", "5"),
    ("Answer: Evelyn", "\\text{Evelyn}"),
    ("\\boxed{3} is wrong.\nAnswer: 4", "4"),
    ("\\boxed{4}\nAnswer: see the box in line 1", "4"),
    ("Final Answer: The final answer is $\\sqrt{2}$. I hope it is correct.", "\\sqrt{2}"),
    ("The answer is \\frac{\\pi}{2}.", "\\frac{\\pi}{2}"),
    ("The answer is 3. No, it is 4.", "4"),
    ("So the curve is $x^2 + 1$ here", "x^2+1"),
    ("x^2+1", "1+x^2"),
    ("It costs $5, and the other costs $7.", "7"),
    ("It falls by **25%** in all", "25"),
    ("She has (in all) 12.", "12"),
    ("So $x = 3 + 4 = 7$.", "7"),
    ("Total:\n- 72", "72"),
    ("Then $10 - 3 = 7 = y.$", "7"),
    ("It is 1\\,200 in all", "1200"),
    ("\\boxed{\\{1, 2\\}}", "\\{2,1\\}"),
    ("\\boxed{72 \\text{ clips}}", "72"),
    ("\\boxed{72 clips}", "72"),
    ("\\boxed{\\$18.50}", "18.5"),
    ("\\boxed{4}", "Work it out.\nThe answer is 4."),
    ("Let's find the answer:\n48 / 2 = 24\n48 + 24 = 72\nShe sold 72 clips.", "72"),
    ("Answer: 16 - 7 = 9\n9 * 2 = 18\nThe answer is 18.", "18"),
    ("\\boxed{5}\n\nLet's verify the answer:\n$2(5)+3 = 13$\nCorrect.", "5"),
    ("\\boxed{72}\n\nCheck the answer: 72 - 24 = 48", "72"),
    *((f"Answer: {x}", "12") for x in ["12 m/s", "12 N", "12°C", "€12", "12%", "12,", "\n- 12"]),
    *((x, "12") for x in ["**Answer: 12** ✅", "The answer is 12!", '{"answer": 12}']),
    *((x, "12") for x in ["The area is 12 cm².", "The correct answer is (C) 12."]),
    *((x, "12") for x in ["答案\uff1a12", "答案是12。", "一共卖了12个。", "<answer>12个</answer>"]),
    *((x, "B") for x in ["Answer: B) 4", "The answer is B. Paris", "\\boxed{\\textbf{(B) } 4}"]),
    # These differ in how the value is written.
    ("Answer: 1.6e-19 C", "1.6e-19"),
    ("Answer: 3 \u00d7 10⁸ m/s", "3e8"),
    ("\\boxed{2.5 million}", "2,500,000"),
    ("\\boxed{12.5 \\%}", "12.5\\%"),
    ("\\boxed{12.5\\%}", "12.5"),
    ("So it is 2√2.", "\\sqrt{8}"),
    ("He has -$10.", "-10"),
    ("\\boxed{0.00004}", "4e-5"),
    ("\\boxed{7.3\\times10^{28}}", "7.3e28"),
    ("\\boxed{q = 1.6 \\times 10^{-19} \\text{ C}}", "1.6e-19"),
    ("\\boxed{(2e-12, 3)}", "(0.000000000002, 3)"),
    ("\\boxed{2^{-70}}", "\\frac{1}{4^{35}}"),
    ("\\boxed{10^{-7}}", 1e-7),
    ("\\boxed{1\\,000\\,000}", "1e6"),
    ("\\boxed{0.333333}", "\\frac{1}{3}"),
    ("\\boxed{1.414214}", "\\sqrt{2}"),
    ("\\boxed{0.3}", 0.1 + 0.2),
    ("\\boxed{0.5\\pi}", "\\frac{\\pi}{2}"),
    ("\\boxed{12.5\\%}", "0.125"),
    ("\\boxed{25\\%}", "0.25"),
    ("\\boxed{2e+1}", "1+2e"),
    ("\\boxed{2e+1}", "20"),
    ("\\boxed{\\infty}", "Infinity"),
    ("Infinity", "Infinity"),
    ("\\boxed{-\\infty}", float("-inf")),
]
WRONG = [
    ("\\boxed{0.0000004}", "0.0000002"),
    ("\\boxed{4.8\\times10^{-19}}", "1.6\\times10^{-19}"),
    ("\\boxed{1.601e-19}", "1.602e-19"),
    ("\\boxed{0}", "1e-12"),
    ("\\boxed{\\frac{1}{7^{30}}}", "\\frac{1}{7^{31}}"),
    ("\\boxed{\\frac{\\pi}{7^{300}}}", "\\frac{\\pi}{7^{301}}"),
    ("\\boxed{(2e-12, 3)}", "(3e-12, 3)"),
    ("\\boxed{q = 0.0000002 \\text{ C}}", "0.0000003"),
    ("It is $0.0000002 \\pi$ here", "0.0000003 \\pi"),
    ("\\boxed{100000000000000000001}", "1e20"),
    ("\\boxed{0.333}", "\\frac{1}{3}"),
    ("\\boxed{0.333334}", "0.333333"),
    ("So \\frac{y}{3}", "3"),
    ("So it is y + 3", "3"),
    ("It comes to 3y", "3"),
    ("We get \\sqrt{3}", "3"),
    ("We get \\log_3 y", "3"),
    ("We get a_3 here", "3"),
    ("It is 5e3", "3"),
    ("It is 2 x 10^3", "3"),
    ("Answer: 3 or 4", "3"),
    *((f"\\boxed{{{x}}}", "4") for x in ["3 or 4", "3 and 4", "abc - 4", "4!", "1 hour 4 minutes"]),
    *((f"Answer: {x}", "4") for x in ["4 million", "(3, 4)", "x > 4", "4y", "4 pi"]),
    *((x, "4") for x in ["So it is √4.", "So it is 4π.", "He has -$4."]),
    *((x, "68") for x in ["23 + 45", "To find 23 + 45, we", "So $23+45$ is", "Answer: 23 + 45"]),
    *((x, "68") for x in ["<answer>4 \\times 17</answer>", "It is (70 - 2).", "What is 136 / 2?"]),
    ("23 + 45 =", "68"),
    ("Answer: A) 4", "B"),
    ("Answer: B or C", "B"),
    ("\\boxed{4} or rather \\boxed{", "4"),
    ("\\boxed{4", "4"),
    ("<answer>4", "4"),
    ("<think>It may be \\boxed{4}", "4"),
    ("<think>\\boxed{4}</think>I do not know.", "4"),
    ("<think>\\boxed{4}</think><answer>5</answer>", "4"),
    ("\\boxed{1e999999999}", "4"),
]


@pytest.mark.parametrize(("response", "reference"), RIGHT)
def test_a_right_answer_scores_1(response, reference):
    assert compute_score(response, reference) == 1


@pytest.mark.parametrize(("response", "reference"), WRONG)
def test_a_wrong_answer_scores_0(response, reference):
    assert compute_score(response, reference) == 0


@pytest.mark.parametrize("loop", ["Answer: ", "the answer is ", "\\boxed{", "<answer>", "1", "$"])
def test_a_response_that_repeats_itself_scores_0(loop):
    assert compute_score(loop * 5000, "7") == 0


def as_fraction(digits, exponent):
    return "\\frac{{{}}}{{{}}}".format(*Decimal(f"{digits}e{exponent}").as_integer_ratio())


RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
NOTATIONS = [
    lambda digits, exponent: f"{Decimal(f'{digits}e{exponent}'):f}",
    lambda digits, exponent: f"{Decimal(f'{digits}e{exponent}'):,f}",
    lambda digits, exponent: f"{Decimal(f'{digits}e{exponent}'):,f}".replace(",", "{,}"),
    lambda digits, exponent: f"{digits}e{exponent}",
    lambda digits, exponent: f"{digits}E{exponent:+03}",
    lambda digits, exponent: f"{digits}\\times10^{{{exponent}}}",
    lambda digits, exponent: f"{digits} \\cdot 10^{{{exponent}}}",
    lambda digits, exponent: f"{Decimal(digits) * 10} \\times 10^{{{exponent - 1}}}",
    lambda digits, exponent: f"{digits} x 10^{exponent}",
    lambda digits, exponent: f"{digits}*10^({exponent})",
    lambda digits, exponent: f"{digits} * 10**{exponent}",
    lambda digits, exponent: f"{digits} \u00d7 10{str(exponent).translate(RAISED)}",
    lambda digits, exponent: f"{digits}\\mathrm{{e}}{{{exponent}}}",
    as_fraction,
]
PLACES = ["\\boxed{%s}", "<answer>%s</answer>", "So.\nAnswer: %s", "#### %s", "It is %s.", "$%s$"]


def test_numbers_of_any_magnitude_are_compared_by_value_in_any_notation():
    chance = random.Random(0)
    for exponent in range(-30, 31):
        for write in NOTATIONS:
            sign, lead = chance.choice(["", "-"]), chance.randint(1, 9)
            rest = chance.choice(["", f".{chance.randrange(10 ** chance.randint(1, 7))}"])
            digits, other = f"{sign}{lead}{rest}", f"{sign}{lead % 9 + 1}{rest}"
            response = chance.choice(PLACES) % write(digits, exponent)
            for reference in (chance.choice(NOTATIONS), lambda *x: float("{}e{}".format(*x))):
                assert compute_score(response, reference(digits, exponent)) == 1, response
                assert compute_score(response, reference(other, exponent)) == 0, response
                off = exponent + chance.choice([-1, 1])
                assert compute_score(response, reference(digits, off)) == 0, response


@pytest.mark.parametrize(
    ("response", "reference", "score"),
    [
        ("23 + 45 = 68.", "68", 1),
        ("68 is wrong, it is 67", "68", 0),
        ("It is 168", "68", 0),
        ("no idea", "68", 0),
        ("", "0", 0),
        ("She pays $1,234.50 in all", "Add them.\n#### 1234.5", 1),
        ("#### 72\nThat took 3 steps", "48 + 24 = 72\n#### 72", 1),
        ("#### 71\nor 72", "72", 0),
        ("#### 1. Add up\nSo 72", "72", 1),
        ("So \\boxed{72}, in 3 steps", 72.0, 1),
        ("\\boxed{1} no, \\boxed{\\frac{1}{2}}", "0.5", 1),
        ("\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        ("\\boxed{x + 1}", "x + 2", 0),
        ("The answer is $\\frac{1}{2}$", "0.5", 1),
        ("The answer is $\\frac{1}{2}$", "2", 0),
        ("It falls to -5", "-5", 1),
        ("10-5", "-5", 0),
        ("3/0", "3", 0),
        ("#### 1. **Setup**\nThe answer is 5", "5", 1),
        ("\\boxed{5}\n#### 2. **Check**", "5", 1),
        ("#### 2\\sqrt{3}", "2", 0),
        ("#### 72 dollars", "72", 1),
        ("Answer: $2^{10}$", "10", 0),
        ("Answer: $2^{10}$", "1024", 1),
        ("Answer: $1{,}000$", "1000", 1),
        ("\u22125", "5", 0),
        ("It is 0.00001", 1e-5, 1),
        ("5.25", "5.25E+00", 1),
        ("1200", "1\u00a0200", 1),
        ("12", "\uff11\uff12", 1),
        ("So 18", "9 * 2 = 18 in 1 day\nA: 18", 1),
        ("4", ["3", "4"], 1),
    ],
)
def test_numbers_in_sentences_and_worked_references(response, reference, score):
    assert compute_score(response, reference) == score


def graded(solution, is_correct):
    return {"is_correct": is_correct, "solution": solution}


# Made-up rows, in the layouts of GSM8K's graded model solutions and of MATH-500.
GRADED_SOLUTIONS = [
    {
        "question": "A ferry makes 6 trips with 250 people each. How many people does it carry?",
        "ground_truth": "It carries 6 * 250 = <<6*250=1500>>1500 people.\nA: 1,500",
        "right": graded("6 trips carry 6*250 = <<6*250=1500>>1500 people\nA: 1500", True),
        "wrong": graded("It carries 6 + 250 = <<6+250=256>>256 people\nA: 256", False),
        "goes on": graded("That is 1500, and back 1500*2 = <<1500*2=3000>>3000\nA: 3000", False),
        "cut off": graded("Each trip has 250 people, so 6 trips have", False),
    },
    {
        "question": "Four stamps cost $10. What does one cost?",
        "ground_truth": "One costs 10 / 4 = $<<10/4=2.5>>2.5.\nA: 2.5",
        "right": graded("A stamp is 10/4 = $<<10/4=2.50>>2.50\nA: 2.50", True),
        "wrong": graded("A stamp is 10/4 = $<<10/4=25>>25\nA: 25", False),
    },
]
WORKED_PROBLEMS = [
    {"solution": r"Of 12 cases 9 work, so $\boxed{\dfrac34}$.", "answer": r"\frac{3}{4}"},
    {"solution": r"The side is $\sqrt{18} = \boxed{3 \sqrt{2}}.$", "answer": r"3\sqrt{2}"},
    {
        "solution": "[asy]\ndot((1,5));\n[/asy]\nThey meet at $\\boxed{(1, -5)}$, by step 2.",
        "answer": r"\left( 1, -5 \right)",
    },
]


def public_rows(name):
    return [list(map(json.loads, path.read_text().splitlines())) for path in shared_data(name)]


def agreements_with_labels(rows):
    return [
        compute_score(cell["solution"], row["ground_truth"]) == cell["is_correct"]
        for row in rows
        for cell in row.values()
        if isinstance(cell, dict)
    ]


@pytest.mark.slow
def test_math_agrees_with_the_labels_of_gsm8k():
    assert agreements_with_labels(GRADED_SOLUTIONS) == [True] * 6
    for rows in public_rows("gsm8k/model_solutions_300.jsonl"):
        agreements = agreements_with_labels(rows)
        assert len(agreements) == 1200
        assert sum(agreements) == 1200


@pytest.mark.slow
def test_math_accepts_the_solutions_of_math_500():
    scores = [
        [compute_score(row["solution"], other["answer"]) for other in WORKED_PROBLEMS]
        for row in WORKED_PROBLEMS
    ]
    assert scores == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    for rows in public_rows("layouts/easyr1_math500.jsonl"):
        assert sum(compute_score(row["solution"], row["answer"]) for row in rows) == 500
