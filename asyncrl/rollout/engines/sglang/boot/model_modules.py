"""Print, as JSON, the module in `sglang.srt.models` that implements each architecture.

The modules are only read, because importing all of them takes many seconds.
"""

import importlib.util
import json
import re
from pathlib import Path

ENTRY_CLASSES = re.compile(r"^EntryClass\b[^=]*=\s*(\[[^\]]*|\w+)", re.MULTILINE)


def modules_by_architecture() -> dict[str, str]:
    package = importlib.util.find_spec("sglang")
    assert package is not None and package.origin is not None
    return {
        name: path.stem
        for path in Path(package.origin).parent.glob("srt/models/*.py")
        for entry in ENTRY_CLASSES.findall(path.read_text(encoding="utf-8"))
        for name in re.findall(r"\w+", re.sub("#.*", "", entry))
    }


if __name__ == "__main__":
    print(json.dumps(modules_by_architecture()))
