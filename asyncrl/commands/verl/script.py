"""This module finds a launch script's verl command by reading the script, and runs none of it."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from asyncrl.commands.verl.commands import folder_after_cd
from asyncrl.commands.verl.conditions import holds, joined
from asyncrl.commands.verl.overrides import OVERRIDE
from asyncrl.commands.verl.unknown import UNKNOWN, unknown, variables_to_set
from asyncrl.commands.verl.words import (
    BREAK,
    MAX_CHARACTERS,
    arguments_of,
    needed_by,
    text_of,
    value_of,
    words_of,
)
from asyncrl.errors import ConfigError

VERL_KEY = re.compile(r"\+{0,2}(actor_rollout_ref|data|trainer|algorithm|async_training)\.[\w.]+=")
VERL_MODULE = re.compile(r"(verl|recipe)\.[\w.]*(main|trainer)\w*$")
# These files choose a Python or a toolkit, and hold no settings.
ACTIVATION = re.compile(r"(^|/)(activate|conda\.sh|set_env\.sh)$")
SETS_VARIABLES = ("read", "mapfile", "readarray", "let", "getopts")
MAX_STATEMENTS = 20_000


def launch_command(
    script: str, arguments: list[str], environment: Mapping[str, str], path: str = "run.sh"
) -> list[str]:
    """Return the expanded words of the script's one command that starts verl.

    An unknown word follows for each file that the script sources and that could not be read.
    """
    reader = _Reader(arguments, environment, os.path.abspath(path))
    try:
        reader.read(_parsed(script))
    except RecursionError:
        raise ConfigError("The script is nested too deeply, or calls itself.") from None
    with_overrides = [words for words in reader.commands if any(map(VERL_KEY.match, words))]
    commands = with_overrides or reader.commands
    if len(commands) != 1:
        raise ConfigError(
            f"Found {len(commands)} commands with verl's overrides, such as "
            "data.train_files=..., and need one. Give the overrides as arguments."
        )
    return commands[0] + reader.unread


def _parsed(script: str) -> Node:
    return Parser(Language(tree_sitter_bash.language())).parse(script.encode()).root_node


class _Reader:
    def __init__(self, arguments: list[str], environment: Mapping[str, str], path: str) -> None:
        self.commands: list[list[str]] = []
        self.unread: list[str] = []
        self._variables = {**environment, "PWD": os.getcwd(), "0": path, "BASH_SOURCE": path}
        self._arguments: list[str] = []
        self._set_arguments(arguments)
        self._functions: dict[str, Node] = {}
        self._shadowed: dict[str, str | None] = {}  # what the running function's locals hide
        self._has_returned: bool | None = False  # from the function or file that is being read
        self._statements = 0

    def read(self, node: Node) -> bool | None:
        """Read a statement. Return whether it succeeds, or None if that is unknown."""
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise ConfigError("The script is too long to follow. Give its overrides as arguments.")
        if self._has_returned:
            return None
        match node.type:
            case "variable_assignment":
                self._assign(node)
                return True
            case "command":
                return self._command(node)
            case "test_command":
                return holds(node, self._variables)
            case "list":
                return self._chain(node)
            case "negated_command":
                outcome = self._all(node.named_children)
                return None if outcome is None else not outcome
            case "unset_command":
                for name in arguments_of(node.named_children, self._variables):
                    self._variables.pop(name, None)
            case "function_definition":
                self._functions[text_of(node.named_children[0])] = node.named_children[-1]
            case "if_statement":
                self._if(node.children[1:])
            case "case_statement":
                self._case(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "compound_statement" if text_of(node).startswith("(("):
                self._forget(_names_in(node))
            case "ERROR" if "=" in text_of(node):
                raise ConfigError(f"Cannot read line {node.start_point.row + 1} as Bash.")
            case "subshell" | "pipeline":
                outer = dict(self._variables)
                self._all(node.named_children)
                self._variables = outer
            case "redirected_statement":
                return self.read(node.named_children[0])
            case _:
                return self._all(node.named_children)
        return None

    def _all(self, nodes: list[Node]) -> bool | None:
        outcomes = [self.read(node) for node in nodes if node.type != "comment"]
        return outcomes[-1] if outcomes else None

    def _assign(self, node: Node) -> None:
        name, value = text_of(node.children[0]), node.child_by_field_name("value")
        if "[" in name:  # one item of an array
            return self._forget([name.partition("[")[0]])
        text = value_of(value, self._variables)
        if node.children[1].type == "+=":
            joint = BREAK if value is not None and value.type == "array" else ""
            earlier = self._variables.get(name, "")
            text = earlier + joint + text if earlier else text
        if node.parent is not None and node.parent.children[0].type == "local":
            self._shadowed.setdefault(name, self._variables.get(name))
        self._variables[name] = text if len(text) < MAX_CHARACTERS else unknown("(too long)")

    def _command(self, node: Node) -> bool | None:
        words = arguments_of(words_of(node), self._variables)
        name = words[0] if words else ""
        if name in self._functions:
            self._call(self._functions[name], words[1:])
        elif name == "shift":
            self._set_arguments(self._arguments[int(words[-1]) if words[-1].isdecimal() else 1 :])
        elif name == "return":
            self._has_returned = True
        elif name == "cd":
            self._variables["PWD"] = folder_after_cd(self._variables.get("PWD", ""), words[-1])
        elif name in ("source", ".") and len(words) > 1:
            self._source(words[1])
        elif name in SETS_VARIABLES:
            self._forget(re.findall(r"\b[A-Za-z_]\w*", " ".join(words[1:])))
        elif name not in ("echo", "printf") and _starts_verl(words):
            self.commands.append(words)
        elif name == "eval" and not re.search(r"conda|mamba", text_of(node)):
            self.unread.append(unknown(text_of(node)))
        return {"true": True, ":": True, "false": False}.get(name)

    def _call(self, body: Node, arguments: list[str]) -> None:
        outer_arguments, outer_shadowed, self._shadowed = self._arguments, self._shadowed, {}
        self._set_arguments(arguments)
        self._until_return(body)
        for name, value in self._shadowed.items():
            self._variables.pop(name, None)
            self._variables |= {} if value is None else {name: value}
        self._set_arguments(outer_arguments)
        self._shadowed = outer_shadowed

    def _until_return(self, body: Node) -> None:
        """Read a function or a sourced file. If it may return early, what it sets is unknown."""
        before, outer, self._has_returned = dict(self._variables), self._has_returned, False
        self.read(body)
        if self._has_returned is None:
            self._doubt_changes(before, [])
        self._has_returned = outer

    def _source(self, name: str) -> None:
        if ACTIVATION.search(name):
            return
        outer = self._variables.get("BASH_SOURCE", "")
        for folder in (self._variables.get("PWD", ""), os.path.dirname(outer)):
            with contextlib.suppress(OSError, ValueError):
                file = Path(folder, os.path.expanduser(name))
                if not file.is_file() or file.stat().st_size > MAX_CHARACTERS:
                    continue
                tree = _parsed(file.read_text("utf-8-sig"))
                if not tree.has_error:
                    self._variables["BASH_SOURCE"] = str(file)
                    break
        else:
            return self.unread.append(unknown(f"source {name}", variables_to_set(name)))
        self._until_return(tree)
        self._variables["BASH_SOURCE"] = outer

    def _set_arguments(self, arguments: list[str]) -> None:
        for place in range(len(self._arguments)):
            self._variables.pop(str(place + 1), None)
        self._arguments = arguments
        self._variables |= {"@": BREAK.join(arguments), "#": str(len(arguments))}
        self._variables |= {str(place): word for place, word in enumerate(arguments, start=1)}

    def _chain(self, node: Node) -> bool | None:
        left, sign, right = node.named_children[0], node.children[1].type, node.named_children[-1]
        before = self.read(left)
        if before is None:
            with self._in_doubt(left):
                return joined(None, sign, self.read(right))
        return self.read(right) if before == (sign == "&&") else before

    def _if(self, rest: list[Node]) -> None:
        """Read an `if`. `rest` is a condition and its body, and then the clauses that follow."""
        then = next((place for place, child in enumerate(rest) if child.type == "then"), 0)
        conditions = [child for child in rest[:then] if child.is_named]
        clauses = [child for child in rest if child.type in ("elif_clause", "else_clause")]
        is_taken = self._all(conditions)
        with self._in_doubt(*conditions) if is_taken is None else contextlib.nullcontext():
            if is_taken is not False:
                self._all([child for child in rest[then:] if child not in clauses])
        with self._in_doubt(*conditions) if is_taken is None else contextlib.nullcontext():
            if not is_taken and clauses and clauses[0].type == "elif_clause":
                self._if(clauses[0].children[1:] + clauses[1:])
            elif not is_taken:
                self._all(clauses)

    def _case(self, node: Node) -> None:
        subject = node.child_by_field_name("value") or node
        value = value_of(subject, self._variables)
        for item in [child for child in node.named_children if child.type == "case_item"]:
            patterns = item.children_by_field_name("value")
            body = [child for child in item.named_children if child not in patterns]
            if UNKNOWN in value:
                with self._in_doubt(subject):
                    self._all(body)
            elif any(fnmatch.fnmatchcase(value, value_of(p, self._variables)) for p in patterns):
                self._all(body)
                return

    def _loop(self, node: Node) -> None:
        """Read a loop's body once. What it assigns is unknown, in the loop and after it."""
        condition, items = (
            node.child_by_field_name("condition"),
            node.children_by_field_name("value"),
        )
        if node.children[0].type == "while" and condition and self.read(condition) is False:
            return
        if items and not arguments_of(items, self._variables):
            return
        assigned = [*_assigned_in(node), *_names_in(node.child_by_field_name("variable"))]
        if node.type == "c_style_for_statement":
            assigned += _names_in(node.child_by_field_name("update"))
        with self._in_doubt(*items):
            self._forget([name for name in assigned if "=" not in self._variables.get(name, "")])
            self._all(node.children_by_field_name("body"))

    @contextlib.contextmanager
    def _in_doubt(self, *conditions: Node) -> Iterator[None]:
        """Make whatever is assigned meanwhile unknown, since it depends on these conditions."""
        needed = [name for node in conditions for name in needed_by(node, self._variables)]
        before = dict(self._variables)
        yield
        self._has_returned = None if self._has_returned else self._has_returned
        self._doubt_changes(before, needed)

    def _doubt_changes(self, before: dict[str, str], needed: list[str]) -> None:
        for name in before.keys() | self._variables.keys():
            old, new = before.get(name, ""), self._variables.get(name, "")
            if old != new:
                self._variables[name] = _either(name, old, new, needed)

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self._variables[name] = unknown(f"${{{name}}}")


def _starts_verl(words: list[str]) -> bool:
    is_module = "-m" in words and any(map(VERL_MODULE.match, words))
    return is_module or any(map(VERL_KEY.match, words))


def _either(name: str, old: str, new: str, needed: list[str]) -> str:
    """Return a variable's value if it may be the old or the new one.

    In a list of overrides only those that differ are unknown, and their keys are still known.
    """
    olds, news = ([word for word in text.split(BREAK) if word] for text in (old, new))
    needed = needed + variables_to_set(old)
    if not all(OVERRIDE.fullmatch(word) and " " not in word for word in olds + news):
        return unknown(f"${{{name}}}", needed)
    words = [word for word in olds if word in news]
    for word in [word for word in olds + news if word not in words]:
        key, _, value = word.partition("=")
        words.append(f"{key}={unknown(value, needed)}")
    return BREAK.join(words)


def _assigned_in(node: Node) -> Iterator[str]:
    if node.type == "variable_assignment" and node.children[1].type == "=":
        yield text_of(node.children[0])
    for child in node.named_children:
        yield from _assigned_in(child)


def _names_in(node: Node | None) -> list[str]:
    return re.findall(r"\b[A-Za-z_]\w*", text_of(node)) if node else []
