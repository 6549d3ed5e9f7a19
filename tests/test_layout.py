"""The package stays easy to find one's way in."""

import ast
import pkgutil
from collections import Counter
from pathlib import Path

import asyncrl

MODULES = {
    path: ast.parse(path.read_text()) for path in Path(asyncrl.__file__).parent.rglob("*.py")
}


def test_the_top_of_the_package_has_few_names():
    names = [x.name for x in pkgutil.iter_modules(asyncrl.__path__) if x.name != "__main__"]
    assert len(names) <= 17, names


def test_every_module_says_what_it_is_for():
    assert [path.name for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []


def test_no_type_name_has_two_meanings():
    names = Counter()
    for node in [node for tree in MODULES.values() for node in tree.body]:
        if isinstance(node, ast.ClassDef):
            names[node.name] += 1
        elif isinstance(node, ast.Assign):
            aliases = [target.id for target in node.targets if isinstance(target, ast.Name)]
            names.update(name for name in aliases if name[0].isupper() and not name.isupper())
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
