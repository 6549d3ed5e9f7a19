"""This module finds a launch script's verl command by reading the script, and runs none of it."""

import fnmatch
import operator
import re
from collections.abc import Iterator, Mapping

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from asyncrl.commands.verl.words import BREAK, UNKNOWN, arguments_of, text_of, value_of
from asyncrl.errors import ConfigError

VERL_KEY = re.compile(r"\+{0,2}(actor_rollout_ref|data|trainer|algorithm|async_training)\.[\w.]+=")
MAX_STATEMENTS = 20_000
ON_TEXT = {"=": operator.eq, "==": operator.eq, "!=": operator.ne}
ON_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def launch_command(script: str, arguments: list[str], environment: Mapping[str, str]) -> list[str]:
    """Return the expanded words of the script's one command that has verl's overrides."""
    reader = _Reader(arguments, environment)
    tree = Parser(Language(tree_sitter_bash.language())).parse(script.encode())
    try:
        reader.read(tree.root_node)
    except RecursionError:
        raise ConfigError("The script is nested too deeply, or calls itself.") from None
    if len(reader.commands) != 1:
        raise ConfigError(
            f"Found {len(reader.commands)} commands with verl's overrides, such as "
            "data.train_files=..., and need one. Give the overrides as arguments."
        )
    return reader.commands[0] + reader.sourced


class _Reader:
    def __init__(self, arguments: list[str], environment: Mapping[str, str]) -> None:
        self.commands: list[list[str]] = []
        self.sourced: list[str] = []
        self._variables = dict(environment)
        self._arguments: list[str] = []
        self._set_arguments(arguments)
        self._functions: dict[str, Node] = {}
        self._statements = 0

    def read(self, node: Node) -> None:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise ConfigError("The script is too long to follow. Give its overrides as arguments.")
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "command":
                self._command(node)
            case "function_definition":
                self._functions[text_of(node.named_children[0])] = node.named_children[-1]
            case "if_statement" | "elif_clause":
                self._if(node.children[1:])
            case "case_statement":
                self._case(node)
            case "list":
                self._succeeds(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._maybe(None, node.named_children)
            case "ERROR" if "=" in text_of(node):
                raise ConfigError(f"Cannot read line {node.start_point.row + 1} as Bash.")
            case _:
                self._maybe(True, node.named_children)

    def _assign(self, node: Node) -> None:
        name, value = text_of(node.children[0]), node.child_by_field_name("value")
        text = value_of(value, self._variables)
        if node.children[1].type == "+=":
            joint = BREAK if value is not None and value.type == "array" else ""
            text = self._variables.get(name, "") + joint + text
        self._variables[name] = text

    def _command(self, node: Node) -> None:
        parts = [child for child in node.named_children if child.type != "variable_assignment"]
        words = arguments_of(parts, self._variables)
        name, outer = words[0] if words else "", self._arguments
        if name in self._functions:
            self._set_arguments(words[1:])
            self.read(self._functions[name])
            self._set_arguments(outer)
        elif name == "shift":
            self._set_arguments(outer[int(words[1]) if words[-1].isdigit() else 1 :])
        elif name in ("source", "."):
            self.sourced.append(UNKNOWN + " ".join(words))
        elif any(map(VERL_KEY.match, words)) and words[0] not in ("echo", "printf"):
            self.commands.append(words)

    def _set_arguments(self, arguments: list[str]) -> None:
        for place in range(len(self._arguments)):
            del self._variables[str(place + 1)]
        self._arguments = arguments
        self._variables |= {"@": BREAK.join(arguments), "#": str(len(arguments))}
        self._variables |= {str(place): word for place, word in enumerate(arguments, start=1)}

    def _succeeds(self, node: Node) -> bool | None:
        """Read a chain of && and ||. Return whether it succeeds, or None if that is unknown."""
        if node.type == "test_command":
            return self._holds(node)
        if node.type != "list":
            self.read(node)
            return True if node.type in ("variable_assignment", "declaration_command") else None
        left, right = node.named_children[0], node.named_children[-1]
        before = self._succeeds(left)
        if before is None:
            self._maybe(None, [right])
            return None
        return self._succeeds(right) if before == (node.children[1].type == "&&") else before

    def _if(self, rest: list[Node]) -> None:
        """Read an `if`. `rest` is a condition and its body, and then the clauses that follow."""
        then = next(place for place, child in enumerate(rest) if child.type == "then")
        conditions = [child for child in rest[:then] if child.is_named]
        holds = self._holds(conditions[0]) if len(conditions) == 1 else None
        clauses = [child for child in rest if child.type in ("elif_clause", "else_clause")]
        self._maybe(holds, [child for child in rest[then:] if child not in clauses])
        if holds is False and clauses and clauses[0].type == "elif_clause":
            self._if(clauses[0].children[1:] + clauses[1:])
        else:
            self._maybe(None if holds is None else not holds, clauses)

    def _case(self, node: Node) -> None:
        value = value_of(node.child_by_field_name("value"), self._variables)
        for item in [child for child in node.named_children if child.type == "case_item"]:
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            if UNKNOWN in value:
                self._maybe(None, body)
            elif any(fnmatch.fnmatchcase(value, value_of(p, self._variables)) for p in patterns):
                return self._maybe(True, body)

    def _maybe(self, is_taken: bool | None, nodes: list[Node]) -> None:
        """Read these nodes if their branch is taken.

        If that is unknown (None), so is whatever they assign.
        """
        if is_taken is None:
            self._forget(nodes)
        for node in nodes if is_taken is not False else []:
            self.read(node)
        if is_taken is None:
            self._forget(nodes)

    def _forget(self, nodes: list[Node]) -> None:
        for name in _assigned_in(nodes):
            earlier = self._variables.get(name, "")
            kept = earlier + BREAK if VERL_KEY.search(earlier) else ""  # a list of overrides
            self._variables[name] = f"{kept}{UNKNOWN}${{{name}}}"

    def _holds(self, test: Node) -> bool | None:
        if test.type != "test_command" or len(test.named_children) != 1:
            return None
        *operands, last = test.named_children[0].children or [test]
        if len(operands) not in (1, 2):
            return None
        sign = text_of(operands.pop())
        values = [value_of(side, self._variables) for side in (*operands, last)]
        is_unset = re.fullmatch(r'"?\$\{?(\w+)\}?"?', text_of(last))
        if sign in ("-z", "-n") and is_unset and is_unset[1] not in self._variables:
            values = [""]
        if any(UNKNOWN in value for value in values) or set(values[-1]) & set("*?"):
            return None
        if sign in ("-z", "-n"):
            return bool(values[0]) == (sign == "-n")
        try:
            if sign in ON_TEXT:
                return ON_TEXT[sign](*values)
            return ON_NUMBERS[sign](*map(int, values))
        except (KeyError, ValueError, TypeError):
            return None


def _assigned_in(nodes: list[Node]) -> Iterator[str]:
    for node in nodes:
        is_loop_variable = node.parent is not None and node.parent.type == "for_statement"
        if node.type == "variable_name" and is_loop_variable:
            yield text_of(node)
        if node.type == "variable_assignment":
            yield text_of(node.children[0])
        yield from _assigned_in(node.named_children)
