"""This module expands a shell word as Bash would, as far as it can without running anything."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from tree_sitter import Node

from asyncrl.commands.verl.commands import output_of
from asyncrl.commands.verl.unknown import UNKNOWN, unknown, variables_to_set

BREAK = "\x01"  # where a word falls into several arguments
MAX_CHARACTERS = 2**20

Variables = dict[str, str]  # an array's items are joined by BREAK

OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    ast.Pow: lambda a, b: a ** min(b, 64) % 2**64,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def arguments_of(nodes: list[Node], variables: Variables) -> list[str]:
    """Expand these words and split them into a command's arguments."""
    words = [word for node in nodes for word in expand(node, variables).split(BREAK)]
    return [word for word in words if word]


def words_of(command: Node) -> list[Node]:
    """Return a command's name and arguments, without its redirections and its own variables."""
    others = ("variable_assignment", "file_redirect", "herestring_redirect", "comment")
    return [child for child in command.named_children if child.type not in others]


def needed_by(node: Node, variables: Variables) -> list[str]:
    """List the unset variables that this part of a script depends on."""
    if node.type == "expansion" and re.match(r"\s*\$\{\w+:?-", text_of(node)):  # it has a default
        return variables_to_set(expand(node, dict(variables)))
    if node.type == "variable_name":
        name = text_of(node)
        return variables_to_set(variables[name]) if name in variables else [name]
    return [name for child in node.named_children for name in needed_by(child, variables)]


def value_of(node: Node | None, variables: Variables) -> str:
    """Expand a word as on the right of an assignment, where nothing is split."""
    if node is not None and node.type == "array":
        items = [child for child in node.named_children if child.type != "comment"]
        return BREAK.join(arguments_of(items, variables))
    value = expand(node, variables).replace(BREAK, " ") if node else ""
    return value if len(value) < MAX_CHARACTERS else unknown("(too long)")


def expand(node: Node, variables: Variables, quoted: bool = False) -> str:
    """Expand one word. BREAK marks where it splits, and UNKNOWN what cannot be worked out."""
    text = text_of(node)
    match node.type:
        case "raw_string" if not quoted:
            return text[1:-1]
        case "string":
            return _pieces(node, node.start_byte + 1, node.end_byte - 1, variables, quoted=True)
        case "simple_expansion" | "expansion":
            value = _parameter(node, variables, quoted)
            return value if quoted else re.sub(r"\s+", BREAK, value)
        case "arithmetic_expansion":
            return _arithmetic(node, variables)
        case "command_substitution":
            value = _substitution(node, variables)
            return value if quoted else re.sub(r"\s+", BREAK, value)
        case "process_substitution" | "ansi_c_string":
            return unknown(text)
    return _pieces(node, node.start_byte, node.end_byte, variables, quoted)


def _pieces(node: Node, start: int, end: int, variables: Variables, quoted: bool) -> str:
    """Expand the node's children between two byte offsets, and unescape the text around them."""

    def literal(first: int, last: int) -> str:
        text = (node.text or b"")[first - node.start_byte : last - node.start_byte].decode()
        return re.sub(r'\\\n|\\([$`"\\])' if quoted else r"\\\n|\\(.)", r"\1", text)

    result = ""
    for child in node.named_children:
        if start <= child.start_byte and child.end_byte <= end:
            # The parser may count white space in a string as part of the expansion after it.
            blank = len(text_of(child)) - len(text_of(child).lstrip())
            blank *= child.type.endswith(("expansion", "substitution"))
            result += literal(start, child.start_byte + blank) + expand(child, variables, quoted)
            start = child.end_byte
    return result + literal(start, end)


def _parameter(node: Node, variables: Variables, quoted: bool) -> str:
    text = text_of(node).strip()
    parts = re.match(r"\$\{?(\w+|[@*#])(?:(\[[@*]\])|\[0\])?(:?[-=+?]|\}$|$)", text)
    if parts is None:
        return unknown(text, needed_by(node, variables))
    name, is_whole_array, operation = parts.groups()
    value = variables.get(name.replace("*", "@"))
    if value is None and is_whole_array and operation == "}":
        return ""  # no environment can supply an array
    if value is not None and not is_whole_array and name not in "@*":
        value = value.partition(BREAK)[0]
    if operation.endswith("+") and UNKNOWN in (value or "") and not is_whole_array:
        return unknown(text, variables_to_set(value or ""))
    is_set = bool(value) if operation.startswith(":") else value is not None
    if operation.endswith("+") and not is_set:
        return ""
    if operation.endswith("+") or (operation.endswith(("-", "=")) and not is_set):
        start = node.end_byte - len(text[parts.end() :].encode())
        value = _pieces(node, start, node.end_byte - 1, variables, quoted)
        if UNKNOWN in value and not variables_to_set(value) and not operation.endswith("+"):
            value = value.replace(UNKNOWN, unknown("", [name]), 1)
        if operation.endswith("="):
            variables[name] = value
    return unknown(f"${{{name}}}", [name]) if value is None else value


def _substitution(node: Node, variables: Variables) -> str:
    commands = [arguments_of(words_of(command), variables) for command in _commands_in(node)]
    output = output_of(commands, variables.get("PWD", unknown("$PWD", ["PWD"])))
    return unknown(text_of(node).strip(), needed_by(node, variables)) if output is None else output


def _commands_in(node: Node) -> Iterator[Node]:
    for child in node.named_children:
        yield from [child] if child.type == "command" else _commands_in(child)


def _arithmetic(node: Node, variables: Variables) -> str:
    formula = _pieces(node, node.start_byte, node.end_byte, variables, quoted=True)
    try:
        return str(_calculate(ast.parse(formula.strip()[1:], mode="eval").body, variables))
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError):
        return unknown(text_of(node).strip(), needed_by(node, variables))


def _calculate(node: Any, variables: Variables) -> int:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.Name():
            return int(variables[node.id])
        case ast.UnaryOp():
            return OPERATORS[type(node.op)](_calculate(node.operand, variables))
        case ast.BinOp():
            sides = (_calculate(side, variables) for side in (node.left, node.right))
            return int(OPERATORS[type(node.op)](*sides))
    raise ValueError
