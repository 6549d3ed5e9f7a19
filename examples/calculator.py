"""A tool for the quickstart's sums. A model that knows tool calls, such as Qwen's, uses it most.

asyncrl train 'env.tools=[examples/calculator.py:calculate]' rollout.max_new_tokens=96
"""

import operator

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(left: float, operation: str, right: float) -> float:
    """Add, subtract, multiply or divide two numbers.

    Args:
        left: The first number.
        operation: One of +, -, * and /.
        right: The second number.
    """
    return OPERATIONS[operation](float(left), float(right))
