"""The docs' links and settings exist, and the tutorial's commands work."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from asyncrl import Config
from asyncrl.config.schema import all_settings
from tests.conftest import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
DOTTED_NAME = re.compile(rf"(?<![\w./-])(?:{'|'.join(Config.model_fields)})\.[a-z_0-9]+\b")
FILE_ENDINGS = (".py", ".json", ".jsonl", ".md", ".sh", ".yaml", ".safetensors", ".log", ".parquet")
NO_SETTINGS = {
    "run-folder.md": {"model.adapter"},  # a key of run.json
    "models.md": {"model.adapter"},
    "development.md": {"model.layers", "model.mlp_size"},  # attributes, in an example
    # These are verl's own.
    "from-verl.md": {"data.max_response_length", "critic.model", "critic.optim", "rollout.n"},
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        is_there = target.exists() and (not anchor or anchor in anchors_of(target))
        if not is_there and not link.startswith("https://"):
            broken.append(link)
    assert broken == []


@each_page
def test_every_setting_that_is_named_exists(page):
    text = page.read_text()
    named = {name for name in DOTTED_NAME.findall(text) if not name.endswith(FILE_ENDINGS)}
    for language, content in BLOCK.findall(text):
        sections = yaml.safe_load(content) if language == "yaml" else {}
        for section in sections.keys() - {"base", "unconverted"}:
            named |= {f"{section}.{name}" for name in sections[section]}
    assert named - all_settings().keys() - NO_SETTINGS.get(page.name, set()) == set()


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


@pytest.mark.slow
def test_the_tutorials_commands_work_when_shrunk(task, task_folder, tmp_path, monkeypatch):
    """They get a tiny model and few steps, and nothing is submitted. test_slurm.py submits jobs."""
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(content)
    tiny = [f"model.path={task_folder / 'model'}"]
    smaller = {
        "train": [*tiny, "run.steps=6", "eval.every_steps=0"],
        "plan": [*tiny, "batch.prompts=4"],
        **dict.fromkeys(["check", "doctor", "slurm"], tiny),
    }
    shell = "".join(content for language, content in BLOCK.findall(text) if language == "sh")
    ran = []
    for line in shell.replace("\\\n", "").splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program == "./run"
        words = words or ["train"]
        if "--submit" in words:
            assert "--submit" in command(words[0], "--help").stdout
            continue
        result = command(*words, *smaller.get(words[0], []))
        assert result.returncode == 0, f"{line}\n{result.stdout}\n{result.stderr}"
        ran.append(words[0])
    assert {"train", "score", "check", "plan", "doctor", "slurm", "report"} <= set(ran)
    assert (tmp_path / "runs/pilot/report.html").exists()
