"""This module decides a shell's tests, such as `[ "$a" = b ]`, where their words are known."""

import fnmatch
import operator
import re

from tree_sitter import Node

from asyncrl.commands.verl.unknown import UNKNOWN
from asyncrl.commands.verl.words import Variables, text_of, value_of

ON_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def holds(test: Node, variables: Variables) -> bool | None:
    """Return whether a test, or an expression in one, holds. None means that this is unknown."""
    if test.type in ("test_command", "parenthesized_expression"):
        is_one = len(test.named_children) == 1
        return holds(test.named_children[0], variables) if is_one else None
    if test.type == "unary_expression" and len(test.children) == 2:
        return _unary(text_of(test.children[0]), test.children[1], variables)
    if test.type == "binary_expression" and len(test.children) == 3:
        left, sign, right = test.children
        return _binary(left, text_of(sign), right, variables)
    return None


def joined(left: bool | None, sign: str, right: bool | None) -> bool | None:
    """Join two outcomes with && or ||. One known side may decide the whole."""
    decisive = sign == "||"
    if decisive in (left, right):
        return decisive
    return None if None in (left, right) else not decisive


def _unary(sign: str, operand: Node, variables: Variables) -> bool | None:
    if sign == "!":
        inner = holds(operand, variables)
        return None if inner is None else not inner
    if sign not in ("-z", "-n"):
        return None
    name = re.fullmatch(r'"?\$\{?(\w+)\}?"?', text_of(operand))
    value = "" if name and name[1] not in variables else value_of(operand, variables)
    return None if UNKNOWN in value else bool(value) == (sign == "-n")


def _binary(left: Node, sign: str, right: Node, variables: Variables) -> bool | None:
    if sign in ("&&", "||"):
        return joined(holds(left, variables), sign, holds(right, variables))
    if left.type.endswith("_expression") or right.type.endswith("_expression"):
        return None
    first, second = value_of(left, variables), value_of(right, variables)
    if UNKNOWN in first + second:
        return None
    if sign in ("=", "==", "!="):
        is_pattern = right.type == "extglob_pattern"
        if not is_pattern and set(second) & set("*?"):
            return None
        is_equal = fnmatch.fnmatchcase(first, second) if is_pattern else first == second
        return is_equal == (sign != "!=")
    try:
        return bool(ON_NUMBERS[sign](int(first), int(second)))
    except (KeyError, ValueError):
        return None
