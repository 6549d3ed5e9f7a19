"""A Python interpreter as a tool. It keeps its variables until the episode ends.

asyncrl train 'env.tools=[examples/python_tool.py:Python]' env.timeout_s=10 \
    rollout.max_new_tokens=256

This is no sandbox: the model's code can do whatever your account can. Train in a container.
"""

import ast
import contextlib
import io
import os
import tempfile


class Python:
    """Each episode gets an instance in a process of its own, and the public methods are tools."""

    def __init__(self) -> None:
        self._variables = {"__name__": "__main__"}
        self._folder = tempfile.TemporaryDirectory(prefix="python-tool-")
        os.chdir(self._folder.name)

    def python(self, code: str) -> str:
        """Run Python code, and return what it prints and the value of its last line.

        Variables and files are kept for later calls.

        Args:
            code: The code to run.
        """
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            self._run(ast.parse(code))
        return printed.getvalue().strip() or "(no output)"

    def close(self) -> None:
        self._folder.cleanup()

    def _run(self, module: ast.Module) -> None:
        """Run the statements, and show the last as an interactive prompt would."""
        earlier, last = module.body[:-1], module.body[-1:]
        exec(compile(ast.Module(earlier, []), "<code>", "exec"), self._variables)
        exec(compile(ast.Interactive(last), "<code>", "single"), self._variables)
