"""These tests check the sbatch script, requeues and the recipes, without a cluster."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from asyncrl import load_config
from asyncrl.launch.slurm.job import SlurmJob, read_job, write_job
from asyncrl.launch.slurm.requeue import prepare_requeue
from asyncrl.records.folder import RunFolder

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


@pytest.mark.slow
def test_printing_warns_of_a_file_of_code_that_is_missing(cli, tmp_path):
    (tmp_path / "loss.py").touch()
    code, script, warnings = cli("slurm", "reward.fn=absent.py", "algo.loss=loss.py:mine")
    assert (code, "#SBATCH" in script, "loss.py" in warnings) == (0, True, False)
    assert f"There is no file {tmp_path / 'absent.py'}." in warnings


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
    for folder in ("out", "disk"):
        (tmp_path / folder).mkdir()
    (tmp_path / "out" / "checkpoints").symlink_to(tmp_path / "disk")
    for step in steps_of(cli("slurm", *task, *chosen, "run.dir=out")[1], tmp_path):
        assert word in step
        (mounts,) = [part.rpartition("=")[2] for part in step if "/scratch" in part]
        folders = (task_folder, tmp_path / "out", tmp_path / "disk", "/scratch")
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


@pytest.mark.parametrize(
    ("state", "asked_to_stop", "step", "is_requeued", "record"),
    [
        ("stopped", False, 5, True, SlurmJob("7", "a", planned_requeues=1, replicas=3)),
        ("stopped", False, 4, True, SlurmJob("7", "a", planned_requeues=0, replicas=3)),
        ("stopped", True, 5, False, SlurmJob("7", "a")),
        ("finished", False, 5, False, SlurmJob("7", "a")),
    ],
)
def test_only_a_run_that_a_signal_stopped_is_requeued(
    tmp_path, state, asked_to_stop, step, is_requeued, record
):
    folder, job = RunFolder(tmp_path), SlurmJob("7", "a")
    write_job(folder, job)
    status = {"state": state, "asked_to_stop": asked_to_stop, "step": step, "replicas": 3}
    folder.status.write_text(json.dumps(status))
    assert prepare_requeue(folder, job, first_step=4) == is_requeued
    assert read_job(folder) == record


def test_the_example_is_what_the_command_writes(cli):
    example = (ROOT / "examples/train.sbatch").read_text()
    assert example.partition("export HF_HUB")[2] == cli("slurm")[1].partition("export HF_HUB")[2]


QWEN2 = {"model_type": "qwen2", "num_hidden_layers": 28, "max_position_embeddings": 4096}
MOE = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "max_position_embeddings": 32768}
MOE |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# The defaults of transformers give the linear attention and the vision tower of this model.
HYBRID_TEXT = {"num_hidden_layers": 40, "max_position_embeddings": 262144, "head_dim": 256}
HYBRID_TEXT |= {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
HYBRID_TEXT |= {"shared_expert_intermediate_size": 512, "full_attention_interval": 4}
HYBRID = {"model_type": "qwen3_5_moe", "text_config": HYBRID_TEXT}
HYBRID |= {"vision_config": {"out_hidden_size": 2048}, "image_token_id": 0}
SHAPES = {
    "qwen2.5-1.5b-8gpu": (QWEN2, 1536, 8960, 12, 2, 151936, True),
    "qwen2.5-math-7b-64gpu": (QWEN2, 3584, 18944, 28, 4, 152064, False),
    "qwen3-30b-a3b-128gpu": (MOE, 2048, 6144, 32, 4, 151936, False),
    "qwen3.5-35b-a3b-64gpu": (HYBRID, 2048, 512, 16, 2, 248320, False),
}


def model_without_weights(folder, tokenizer_folder, shape):
    shutil.copytree(tokenizer_folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    names = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    config = dict(zip([*names.split(), "tie_word_embeddings"], shape[1:], strict=True))
    if text := shape[0].get("text_config"):
        config = shape[0] | {"text_config": config | text}
    (folder / "config.json").write_text(json.dumps(shape[0] | config))
    return folder


@pytest.fixture
def recipe_arguments(task, task_folder, tmp_path):
    def arguments(recipe):
        model = model_without_weights(tmp_path / "model", task_folder / "model", SHAPES[recipe])
        data = [f"data.{key}={task_folder / 'data.jsonl'}" for key in ("train", "eval")]
        return [ROOT / f"configs/{recipe}.yaml", f"model.path={model}", *data]

    return arguments


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "nodes", "billions"),
    list(zip(SHAPES, (1, 8, 16, 8), (1.54, 7.62, 30.53, 35.11), strict=True)),
)
def test_a_recipe_passes_check_without_its_weights(
    cli, recipe_arguments, sglang_python, recipe, nodes, billions
):
    code, output, error = cli("check", *recipe_arguments(recipe), "--json")
    assert code == 0, error
    report = json.loads(output)
    assert [sum(share["devices"] for share in node) for node in report["placement"]] == [8] * nodes
    memory = report["memory"]
    assert memory["staged_weights"] == pytest.approx(2e9 * billions, rel=0.005)
    assert memory["checkpoint"] == 7 * memory["staged_weights"]
    assert memory["learner_state"] + memory["learner_activations"] < 60 * 2**30
    assert "are not here, and so are not checked" in " ".join(report["warnings"])


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        ([], 2, "the learner's weights and optimizer take 127.7 GiB on each GPU, and one has 80"),
        (["cluster.gpu_memory_gb=180"], 0, "With activations, a learner's GPU needs about"),
        (["cluster.gpu_memory_gb=0"], 0, "of weights and optimizer"),
        (["cluster.gpu_memory_gb=null"], 0, "more than 80 GiB"),
        (["cluster.gpu_memory_gb=null", "model.overrides.num_hidden_layers=80"], 2, "no GPU has"),
        (["lora.rank=8", "cluster.gpu_memory_gb=24", "rollout.dtype=float32"], 2, "a replica's"),
    ],
)
def test_a_run_that_cannot_fit_its_gpus(cli, recipe_arguments, overrides, code, message):
    on_one_gpu = ["learner={}", "rollout={max_new_tokens: 28000}", "staleness={}"]
    result = cli("check", *recipe_arguments("qwen2.5-math-7b-64gpu"), *on_one_gpu, *overrides)
    assert (result[0], message in result[1] + result[2]) == (code, True), result


def test_the_script_asks_for_the_estimated_host_memory(cli, recipe_arguments):
    arguments = recipe_arguments("qwen3-30b-a3b-128gpu")

    def requests(*overrides):
        return re.findall(r"#SBATCH (--mem\S*)", cli("slurm", *arguments, *overrides)[1])

    def gibibytes(*overrides):
        (request,) = requests(*overrides)
        return int(re.fullmatch(r"--mem=(\d+)G", request)[1])

    assert 114 < gibibytes() < 512  # a sampling node stages 114 GiB
    # Eight ranks offload 18 bytes for each of their 0.636 billion parameters, plus the margin.
    offload = gibibytes("learner.megatron_args.optimizer_cpu_offload=true") - gibibytes()
    assert offload == pytest.approx(1.25 * 8 * 18 * 0.636e9 / 2**30, rel=0.02)
    assert requests("slurm.sbatch=[--mem-per-gpu=90G]") == ["--mem-per-gpu=90G"]
    assert requests("model.path=absent/model") == ["--mem=0"]
    assert requests("reward={fn: model, args: {path: a/b}}") == ["--mem=0"]
