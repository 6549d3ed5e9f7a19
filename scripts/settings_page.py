"""This script writes docs/settings.md from the descriptions in asyncrl/config/."""

import json
import textwrap
import typing
from pathlib import Path

from pydantic.fields import FieldInfo

from asyncrl.config.env import McpServer
from asyncrl.config.live import LIVE_KEYS
from asyncrl.config.reward import Term
from asyncrl.config.schema import Config
from asyncrl.config.task import EvalSet, TrainSource

INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_page.py from the descriptions in asyncrl/config/. -->

To set up a run, write one YAML file with the settings that differ from the defaults. Only
`model.path` and `data.train` are required.

```yaml
# my.yaml
run:
  dir: runs/gsm8k
  steps: 200
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: openai/gsm8k:main
  eval: openai/gsm8k:main@test
reward:
  fn: math
batch:
  prompts: 32
  samples_per_prompt: 8
staleness:
  max_lag: 4
```

To change a setting for one run, add `section.key=value` after the file's name:

```sh
asyncrl check my.yaml    # validate the settings, and show what would run
asyncrl train my.yaml run.dir=runs/faster learner.lr=3e-6 'learner.betas=[0.9, 0.95]'
```

An override's value is read as YAML, and `null` unsets a setting. Further dots reach into a mapping,
as in `rollout.sglang_args.page_size=16`. Relative paths start at the working directory. If you name
no file, the overrides apply to [the quickstart](../asyncrl/config/quickstart.yaml). An override
reaches [one source of a list](many-tasks.md#on-the-command-line) by its name or its place, as in
`data.train.0.weight=2`.

To build one file on another, name the other file as its `base`:

```yaml
# looser.yaml
base: my.yaml    # this path starts at the folder of looser.yaml
run:
  dir: runs/looser
staleness:
  max_lag: 16
```

Mappings are merged with the base's key by key, and lists replace the base's. A base may have a base
of its own. If the base is the `config.yaml` in a run's folder, its `run.dir` is not inherited, so
the new run does not resume the old one.

A setting that is marked **Live** can be [changed while the run trains](tuning.md), as in
`asyncrl set runs/gsm8k staleness.max_lag=8`. The [glossary](glossary.md) defines asyncrl's terms.
"""

# For each section of the config: what it covers, for the contents, and its introduction.
SECTIONS = {
    "run": (
        "the run's folder, length, seed and device",
        "The `run` section says where a run keeps its files, how many [steps](glossary.md#step) "
        "it makes, and what it runs on. See [a run's folder](run-folder.md), and "
        "[running on GPUs](gpus.md) for the fused kernels.",
    ),
    "model": (
        "the model to train",
        "The `model` section names the model that training starts from. See [models](models.md).",
    ),
    "data": (
        "the prompts for training and evaluation",
        "The `data` section says where the prompts and their reference answers come from, and how "
        "a row becomes a prompt. See [data](data.md).",
    ),
    "reward": (
        "how responses are scored",
        "The `reward` section says how each response is scored. Rewards are computed beside each "
        "[replica](glossary.md#replica) while sampling goes on, and a [group](glossary.md#group) "
        "whose reward keeps failing is [set aside](glossary.md#set-aside). See "
        "[rewards](rewards.md).",
    ),
    "env": (
        "tools and multi-turn environments",
        "The `env` section turns each response into an [episode](glossary.md#episode) of several "
        "turns, with tools or an environment. See [tools and environments](environments.md).",
    ),
    "filter": (
        "which groups are trained on",
        "The `filter` section chooses which [groups](glossary.md#group) are worth training on. A "
        "rejected group is [set aside](glossary.md#set-aside), and a new prompt takes its "
        "[seat](glossary.md#seat), so every step keeps its size. See [data](data.md).",
    ),
    "batch": (
        "the size of a step",
        "The `batch` section sets the size of a [step](glossary.md#step), which is one optimizer "
        "update on `batch.prompts` [groups](glossary.md#group) of responses. Neither setting may "
        "change on a resume. See [how it works](how-it-works.md).",
    ),
    "rollout": (
        "the inference engines and their GPUs",
        "The `rollout` section sets up the sampling side of a run. Each "
        "[replica](glossary.md#replica) is an inference engine with a "
        "[rollouter](glossary.md#rollouter) that drives it and sends its tokens to the "
        "[queue](glossary.md#queue). Sampling takes `replicas` x `tensor_parallel` GPUs. See "
        "[engines](engines.md).",
    ),
    "learner": (
        "the optimizer, and the GPUs that train",
        "The `learner` section sets up the [learner](glossary.md#learner), which is the training "
        "side of a run. It takes `tensor_parallel` x `context_parallel` x `pipeline_parallel` x "
        "`data_parallel` GPUs, in addition to those that sample. See [the learner](learner.md).",
    ),
    "lora": (
        "training adapters instead of all weights",
        "The `lora` section makes the learner train low-rank adapters on the attention and MLP "
        "projections. See [the learner](learner.md).",
    ),
    "algo": (
        "the advantage, the loss and the off-policy correction",
        "The `algo` section chooses the advantage, the loss, and the correction for tokens that "
        "an older [version](glossary.md#version) of the weights sampled. That version is called "
        "the sampler below. See [algorithms](algorithms.md) for the formulas and the presets.",
    ),
    "teacher": (
        "how teachers are served and asked",
        "The `teacher` section applies to `algo.teacher`, and to each source's own teacher. See "
        "[distillation](distillation.md).",
    ),
    "critic": (
        "the value model of `gae`",
        "The `critic` section describes the value model that `algo.advantage=gae` trains. The "
        "critic has the policy's layout, optimizer settings and LoRA rank.",
    ),
    "weights": (
        "how new weights reach the engines",
        "The `weights` section says how each new [version](glossary.md#version) gets from the "
        "learner to the [replicas](glossary.md#replica). See [weights](weights.md).",
    ),
    "staleness": (
        "how far off-policy training may go",
        "The `staleness` section trades throughput against the [lag](glossary.md#lag) of the "
        "trained tokens. The [staleness bound](glossary.md#staleness-bound) limits the oldest "
        "token, the [lead](glossary.md#lead) sets how far sampling usually runs ahead, and a rule "
        "deals with [overdue](glossary.md#overdue) groups and their "
        "[stragglers](glossary.md#straggler). See [tuning staleness](tuning.md).",
    ),
    "checkpoint": (
        "when checkpoints are saved and deleted",
        "The `checkpoint` section says how often a run saves. A run also saves whenever it ends, "
        "and at each evaluation after the first. See [checkpoints and faults](faults.md).",
    ),
    "eval": (
        "when and how the model is evaluated",
        "The `eval` section says when and how the model is evaluated on `data.eval`. Each "
        "evaluation samples from exactly one [version](glossary.md#version). An entry of "
        "`data.eval` may override `temperature`, `top_p`, `samples` and `max_new_tokens`. See "
        "[data](data.md).",
    ),
    "log": (
        "wandb, TensorBoard and saved samples",
        "The `log` section adds loggers to the metrics, samples and [ledger](glossary.md#ledger) "
        "that every run writes to [its folder](run-folder.md).",
    ),
    "faults": (
        "restarts and time limits",
        "The `faults` section says when the [driver](glossary.md#driver) restarts a process, and "
        "when it gives up. See [checkpoints and faults](faults.md).",
    ),
    "cluster": (
        "the nodes, their network and Ray",
        "The `cluster` section describes the machines that a run is placed on. See "
        "[Slurm and Ray](cluster.md).",
    ),
    "slurm": (
        "the Slurm job",
        "The `slurm` section fills in the job script that `asyncrl slurm` writes. The numbers of "
        "nodes and GPUs follow from `rollout` and `learner`. See [Slurm and Ray](cluster.md).",
    ),
}

# For each setting that may be a list: the class of its entries, and an example.
ENTRIES = {
    "data.train": (
        TrainSource,
        "- {path: math.parquet, weight: 3}\n- {path: trivia.csv, weight: 1, prompt_key: clue}",
    ),
    "data.eval": (
        EvalSet,
        "- gsm8k-test.jsonl\n- {path: aime.parquet, name: aime, samples: 32, temperature: 1.0}",
    ),
    "reward.fn": (Term, "- math\n- {fn: mine.py:politeness, name: polite, weight: 0.5}"),
    "env.mcp": (McpServer, "- server.py\n- {url: 'http://localhost:8000/mcp', stateless: true}"),
}


def choices_of(annotation: object) -> list[str]:
    """Return the values of a `Literal`, also of one in a union such as `Literal[...] | None`."""
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(parts)
    return [choice for part in parts for choice in choices_of(part)]


def default_of(field: FieldInfo) -> str:
    """Show a default as it would be written in YAML."""
    if field.is_required():
        return "required"
    if field.default is None:
        return "unset"
    if isinstance(field.default, float):
        return f"`{field.default}`".replace("e-0", "e-")
    is_a_word = isinstance(field.default, str) and field.default.isalpha()
    return f"`{field.default if is_a_word else json.dumps(field.default)}`"


def values_of(field: FieldInfo) -> str:
    """Show a setting's choices if it has any, and otherwise its unit."""
    unit = field.json_schema_extra["unit"]
    choices = ", ".join(f"`{choice}`" for choice in choices_of(field.annotation))
    if unit == "switch":
        return "`true`, `false`"
    if unit == "choice" or not choices:
        return choices or unit
    is_list = typing.get_origin(field.annotation) is list
    return f"a list of {choices}" if is_list else f"{unit}, or {choices}"


def table(heading: str, fields: dict[str, FieldInfo]) -> str:
    rows = [f"| {heading} | Default | Unit or choices | Meaning |", "|---|---|---|---|"]
    for name, field in fields.items():
        meaning = field.description + (" **Live.**" if name in LIVE_KEYS.values() else "")
        rows.append(f"| `{name}` | {default_of(field)} | {values_of(field)} | {meaning} |")
    return "\n".join(rows)


def paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def entry_blocks(setting: str) -> list[str]:
    """Describe the entries of a setting that may be a list."""
    entry, example = ENTRIES[setting]
    section, name = setting.split(".")
    main_key = "url` or `command" if entry is McpServer else next(iter(entry.model_fields))
    return [
        f"### An entry of `{setting}`",
        paragraph(
            f"When `{setting}` is a list, each entry is a mapping with the keys below. An entry "
            f"that is plain text stands for its `{main_key}`."
        ),
        f"```yaml\n{section}:\n  {name}:\n{textwrap.indent(example, '    ')}\n```",
        table("Key", entry.model_fields),
    ]


def page() -> str:
    contents = [f"| [`{name}`](#{name}) | {SECTIONS[name][0]} |" for name in Config.model_fields]
    blocks = [INTRODUCTION.rstrip(), "\n".join(["| Section | Covers |", "|---|---|", *contents])]
    for section, part in Config.model_fields.items():
        fields = {f"{section}.{key}": field for key, field in part.annotation.model_fields.items()}
        blocks += [f"## `{section}`", paragraph(SECTIONS[section][1]), table("Setting", fields)]
        blocks += [block for name in fields if name in ENTRIES for block in entry_blocks(name)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "settings.md").write_text(page())
