"""Arms the hooks in hooks/sitecustomize.py."""

import json
from pathlib import Path


class Triggers:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.environment = {
            "PYTHONPATH": str(Path(__file__).with_name("hooks")),
            "ASYNCRL_TRIGGERS": str(folder),
        }

    def arm(self, phase: str, action: str, **details: object) -> None:
        draft = self.folder / "draft"
        draft.write_text(json.dumps({"action": action, **details}))
        draft.rename(self.folder / phase)

    def has_fired(self, phase: str) -> bool:
        return not (self.folder / phase).exists()
