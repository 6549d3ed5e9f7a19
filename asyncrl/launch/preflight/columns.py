"""This module finds out how a run treats its data's columns: by which rules, and who reads them."""

import ast
import contextlib

from asyncrl.config import Config
from asyncrl.config.sources import SourceTask
from asyncrl.launch.preflight.resume import is_of_first_release
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from asyncrl.tasks.data.columns import CURRENT_RULES, FIRST_RULES
from asyncrl.tasks.data.render import columns_in
from asyncrl.tasks.rewards.load import is_own
from asyncrl.tasks.user_code import sources_behind


def column_rules_of(folder: RunFolder) -> int:
    """Return the rules by which a folder's run chose its columns, or today's for a new run."""
    is_older = is_of_first_release(folder) and (
        checkpoints.latest_step(folder) or folder.has_model()
    )
    return FIRST_RULES if is_older else CURRENT_RULES


def names_read(config: Config, task: SourceTask, parameters: set[str]) -> set[str]:
    """Collect the names by which a template, a reward or an environment may read a column.

    Code reads a column if it has a parameter of that name, or has the name in quotes.
    """
    terms = task.reward.terms()
    names = parameters | set(columns_in(config.data.prompt_template))
    for term in terms:
        if term.fn in ("judge", "compare"):
            names |= set(columns_in(str(term.args.get("prompt", ""))))
    arguments = [task.env.args, *(term.args for term in terms)]
    names |= {value for args in arguments for value in args.values() if isinstance(value, str)}
    own = [term.fn for term in terms if is_own(term)]
    own += [str(term.args.get("fn") or "") for term in terms if term.fn == "compare"]
    for code in filter(None, [task.env.driver, *own]):
        for source in sources_behind(code).values():
            with contextlib.suppress(SyntaxError, ValueError):  # in a module that never runs
                constants = (x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.Constant))
                names |= {each.value for each in constants if isinstance(each.value, str)}
    return names
