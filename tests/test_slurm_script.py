"""The script and the recipes, without a cluster."""

import json
import math
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from asyncrl import load_config
from asyncrl.config.schema import ModelSettings
from asyncrl.models.architecture import tensor_shapes
from asyncrl.models.source import open_source

ROOT = Path(__file__).parents[1]
AWKWARD = 'it\'s "$(touch was-run)" `touch was-run`\n#SBATCH --x; {a}: 100% \\n é'


def test_the_layout_gives_nodes_and_gpus(cli):
    code, script, warnings = cli(
        "slurm", ROOT / "configs/qwen2.5-math-7b-64gpu.yaml", "slurm.account=a b"
    )
    assert (code, "is not on the disk" in warnings) == (0, True)
    for line in ("--nodes=8", "--gpus-per-node=8", "--account='a b'", "--signal=B:USR1@900"):
        assert f"#SBATCH {line}\n" in script
    assert "#SBATCH --gpus-per-node=2\n" in cli("slurm")[1]


def steps_of(script, tmp_path):
    """Run the script with a stand-in for srun, and give each step's arguments."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/srun").write_text('#!/bin/bash\nprintf "%s\\0" "$@" > step-$$\n')
    (tmp_path / "bin/srun").chmod(0o755)
    subprocess.run(
        ["bash", "-c", script], env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}, check=True
    )
    return [file.read_text().split("\0")[:-1] for file in tmp_path.glob("step-*")]


def test_users_text_stays_text(cli, task, tmp_path):
    overrides = [*task, f"data.system_prompt={AWKWARD}", "run.dir=a'b $c", "data.answer_key=007"]
    overrides += [f"cluster.rollout_env.A={json.dumps(AWKWARD)}", "slurm.setup=[touch set-up]"]
    overrides += ["rollout.sglang_args.x=1e-7", "reward.fn=[math, {fn: format, weight: 0.5}]"]
    ray, train = sorted(steps_of(cli("slurm", *overrides)[1], tmp_path), key=lambda x: "train" in x)
    assert (tmp_path / "set-up").exists()
    assert not (tmp_path / "was-run").exists()
    config = load_config({}, train[train.index("train") + 2 :])
    assert config == load_config({}, ray[ray.index("ray") + 2 :])
    assert config.data.system_prompt == config.cluster.rollout_env["A"] == AWKWARD
    assert (config.run.dir, config.data.answer_key) == (str(tmp_path / "a'b $c"), "007")
    given = load_config(None, overrides)
    assert (config.rollout, config.reward) == (given.rollout, given.reward)


@pytest.mark.parametrize(
    ("container", "word"), [("pyxis", "--container-image=my.img"), ("apptainer", "my.img")]
)
def test_a_container_mounts_what_the_run_needs(cli, task, task_folder, tmp_path, container, word):
    chosen = [f"slurm.container={container}", "slurm.image=my.img", "slurm.mounts=[/scratch]"]
    for step in steps_of(cli("slurm", *task, *chosen, "run.dir=out")[1], tmp_path):
        assert word in step
        (mounts,) = [part.rpartition("=")[2] for part in step if "/scratch" in part]
        folders = (task_folder, tmp_path / "out", "/scratch")
        assert set(mounts.split(",")) == {f"{folder}:{folder}" for folder in folders}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.partition=a\nrm x", "cannot be an #SBATCH line"),
        ("slurm.sbatch=[exclusive]", "cannot be an #SBATCH line"),
        ("slurm.time=5", "leaves no time"),
        ("slurm.time=4h", "slurm.time"),
        ("slurm.container=pyxis", "set both container and image"),
        ("cluster.address=auto", "brings up its own Ray"),
    ],
)
def test_a_bad_setting(cli, override, message):
    code, script, error = cli("slurm", override)
    assert (code, script, message in error) == (2, "", True)


def test_requeues_have_a_limit(cli, task, tmp_path, monkeypatch):
    for name, value in {"JOB_ID": "7", "JOB_NAME": "a", "RESTART_COUNT": "9"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    (tmp_path / "slurm.json").write_text('{"id": "7", "name": "a", "planned_requeues": 5}')
    code, _, error = cli("slurm-task", "train", tmp_path, *task, f"run.dir={tmp_path}")
    assert (code, "requeued 4 times" in error) == (1, True)


def test_the_example_is_what_the_command_writes(cli):
    example = (ROOT / "examples/train.sbatch").read_text()
    assert example.partition("export HF_HUB")[2] == cli("slurm")[1].partition("export HF_HUB")[2]


QWEN2 = {"model_type": "qwen2", "num_hidden_layers": 28, "max_position_embeddings": 4096}
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "max_position_embeddings": 32768}
MOE |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "qwen2.5-1.5b-8gpu": (QWEN2, 1536, 8960, 12, 2, 151936, True),
    "qwen2.5-math-7b-64gpu": (QWEN2, 3584, 18944, 28, 4, 152064, False),
    "qwen3-30b-a3b-128gpu": (MOE, 2048, 6144, 32, 4, 151936, False),
}


def hollow_model(folder, tokenizer_folder, shape):
    """A real model's shapes, in a sparse file of zeros."""
    shutil.copytree(tokenizer_folder, folder)
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    config = dict(zip([*names.split(), "tie_word_embeddings"], shape[1:], strict=True)) | shape[0]
    (folder / "config.json").write_text(json.dumps(config))
    header, end = {}, 0
    for name, sides in tensor_shapes(
        open_source(ModelSettings(path=str(folder))).architecture
    ).items():
        start, end = end, end + 2 * math.prod(sides)
        header[name] = {"dtype": "BF16", "shape": sides, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return end


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "nodes"), list(zip(SHAPES, (1, 8, 16), strict=True)))
def test_a_recipe_passes_check(cli, task, task_folder, tmp_path, sglang_python, recipe, nodes):
    size = hollow_model(tmp_path / "model", task_folder / "model", SHAPES[recipe])
    data = task_folder / "data.jsonl"
    local = ["model.path=./model", f"data.train={data}", f"data.eval={data}"]
    code, output, error = cli("check", ROOT / f"configs/{recipe}.yaml", *local, "--json")
    (tmp_path / "model" / "model.safetensors").unlink()
    assert code == 0, error
    report = json.loads(output)
    assert [sum(share["devices"] for share in node) for node in report["placement"]] == [8] * nodes
    memory = report["memory"]
    assert memory["staged_weights"] == size
    assert memory["learner_state"] + memory["learner_activations"] < 60 * 2**30
