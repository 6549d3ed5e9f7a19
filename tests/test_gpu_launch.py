"""These tests check what a run on GPUs installs, sets and refuses before it computes anything."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncrl import ConfigError, RunError, load_config
from asyncrl.launch.environment import RoleResources, environment_of
from asyncrl.launch.preflight.resolve import resolve_device
from asyncrl.launch.preflight.versions import check_versions
from asyncrl.models.source import open_architecture
from asyncrl.rollout.engines.sglang import options, server
from asyncrl.rollout.main import check_room_to_stage
from scripts.needed import needed

ROOT = Path(__file__).parents[1]
RECIPE = str(ROOT / "configs" / "qwen3-30b-a3b-128gpu.yaml")
SGLANG = "rollout.engine=sglang"


def on_gpus(*overrides):
    config = load_config(None, ["run.device=cuda", *overrides])
    resolve_device(config, has_gpus=True)
    return config


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


def install(folder, name, version):
    (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / f"{name}-{version}.dist-info/METADATA").write_text(
        f"Name: {name}\nVersion: {version}"
    )


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        (["slurm", RECIPE, "--submit"], ["ray", "sglang-cuda"]),
        (["slurm", SGLANG, "log.wandb_project=a"], ["ray", "wandb", "path-of-sglang-cuda"]),
        (["slurm", SGLANG, "run.device=cpu"], ["ray", "sglang-cpu"]),
        (["slurm", RECIPE, "slurm.container=pyxis", "slurm.image=a"], []),
        (["doctor", "--submit", SGLANG], ["ray", "sglang-cuda"]),
        (["bench", "--steps", "4", SGLANG], ["sglang-cpu"]),
        (["check", RECIPE], ["ray", "sglang-cpu"]),
        (["train", SGLANG, "rollout.sglang_python=/mine"], []),
        (["train", "no.such=setting"], []),
    ],
)
def test_what_a_machine_without_a_gpu_installs(monkeypatch, arguments, names):
    monkeypatch.delenv("ASYNCRL_SGLANG_PYTHON", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("scripts.needed.CUDA_SGLANG", ROOT / "absent")
    assert needed(*arguments) == names


def test_check_uses_a_cuda_sglang_that_is_there(monkeypatch, tmp_path):
    monkeypatch.delenv("ASYNCRL_SGLANG_PYTHON", raising=False)
    monkeypatch.setattr("scripts.needed.CUDA_SGLANG", tmp_path)
    assert needed("check", RECIPE) == ["ray", "sglang-cuda"]


def test_run_installs_ray_and_the_cuda_sglang_for_a_job(tmp_path, monkeypatch):
    """A script stands in for pip, since the CUDA packages take many gigabytes."""
    monkeypatch.delenv("ASYNCRL_SGLANG_PYTHON", raising=False)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    python = (
        f'[ "$2" = pip ] || exec {sys.executable} "$@"\necho "$0 ${{@: -1}}" >>{tmp_path}/asked'
    )
    for environment in (".venv", ".venv-sglang-cuda"):
        script(tmp_path / environment / "bin/python", python)
        script(tmp_path / environment / "bin/pip", "")
    script(tmp_path / ".venv/bin/asyncrl", "echo $ASYNCRL_SGLANG_PYTHON")
    printed = subprocess.run([tmp_path / "run", "slurm", RECIPE], capture_output=True, text=True)
    assert "--submit installs it" in printed.stderr
    chosen = subprocess.check_output([tmp_path / "run", "slurm", RECIPE, "--submit"], text=True)
    assert chosen.strip() == printed.stdout.strip() == f"{tmp_path}/.venv-sglang-cuda/bin/python"
    asked = (tmp_path / "asked").read_text().splitlines()
    assert [line for line in asked if not line.endswith(" editables")][1:] == [
        f"{tmp_path}/.venv/bin/python {tmp_path}[ray]",
        f"{chosen.strip()} sglang==1.0.1",
    ]


@pytest.fixture
def sglang_with(tmp_path):
    """Make an interpreter that has only the records of these packages."""

    def sglang_with(**packages):
        for name, version in packages.items():
            install(tmp_path / "site", name, version)
        only_those = f'PYTHONPATH={tmp_path}/site exec {sys.executable} -S "$@"'
        return f"rollout.sglang_python={script(tmp_path / 'env/bin/python', only_those)}"

    return sglang_with


def test_a_cpu_sglang_is_refused_for_a_job_and_named_by_check(cli, task, sglang_with):
    settings = [*task, SGLANG, "run.device=cuda", sglang_with(sglang="1.0.1", torch="2.13.0")]
    code, _, error = cli("slurm", *settings, "--submit")
    assert (code, "needs sglang-kernel" in error) == (2, True)
    code, output, _ = cli("check", *settings)
    assert (code, "is built for a CPU" in output) == (0, True)


@pytest.mark.parametrize(
    ("refused", "own", "code", "calls"),
    [("--mem", "[]", 0, 3), ("--mem", "[--mem=9G]", 2, 1), ("--time", "[]", 2, 1)],
)
def test_a_site_that_forbids_an_option(cli, task, tmp_path, monkeypatch, refused, own, code, calls):
    """Only asyncrl's own request for memory is given up."""
    refuse = f'grep -q "^#SBATCH {refused}" "$2" && echo "{refused} is not allowed" >&2 && exit 1'
    script(tmp_path / "bin/sbatch", f"echo >>{tmp_path}/calls; {refuse}; echo 7")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    result = cli("slurm", *task, f"run.dir={tmp_path}/run", f"slurm.sbatch={own}", "--submit")
    assert (result[0], f"{refused} is not allowed" in result[2]) == (code, True)
    assert len((tmp_path / "calls").read_text()) == calls


def test_released_settings_that_do_harm_or_nothing_get_a_warning(
    cli, task, sglang_with, monkeypatch
):
    monkeypatch.setattr("asyncrl.learner.check._check_megatron_args", lambda *_: None)
    python = sglang_with(sglang="1.0.1", sglang_kernel="0.4.12", torch="2.15.0")
    settings = ["weights.transport=collective", "learner.megatron_args.bucket_size=1000"]
    code, output, _ = cli("check", *task, SGLANG, "run.device=cuda", python, *settings)
    assert (code, "built for a CPU" in output) == (0, False)
    assert "bucket_size has no effect" in output
    assert "collective has never run on NCCL" in output


def test_a_transformer_engine_that_does_not_load_is_named(tmp_path, monkeypatch):
    install(tmp_path, "transformer_engine", "2.21.0")
    (tmp_path / "transformer_engine.py").write_text("raise OSError('undefined symbol: cublasLt')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    config = on_gpus("learner.kernels=torch")
    assert check_versions(config, imports=False) == []
    with pytest.raises(ConfigError, match=r"does not load \(OSError: undefined symbol"):
        check_versions(config, imports=True)


def test_the_roles_variables(monkeypatch):
    names = ("CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF", "NCCL_CUMEM_ENABLE")
    for name in (*names, "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)

    def values(kind, *overrides):
        environment = environment_of(
            on_gpus(SGLANG, *overrides), kind, RoleResources(["0"], 0, "lo", 1)
        )
        return [environment.get(name) for name in names]

    assert values("learner") == ["1", "expandable_segments:True", None]
    assert values("rollout") == values("learner", "run.device=cpu") == [None] * 3
    assert [values(x, "weights.transport=collective")[2] for x in ("learner", "rollout")] == [
        "0"
    ] * 2
    monkeypatch.setenv(names[0], "8")
    assert values("learner")[0] == "8"


def test_sglang_finds_its_ninja_and_runs_nothing_from_shared_memory(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    environment = options.server_environment(on_gpus(f"rollout.sglang_python={tmp_path}/python"))
    assert environment["PATH"] == f"{tmp_path}:{os.environ['PATH']}"
    assert environment["SGLANG_NUMA_BIND_V2"] == "0"


def test_routing_replay_gets_a_backend_that_reports_its_routes(sglang_with):
    replay = [SGLANG, "learner.replay_routing=true", sglang_with(sglang="1.0.1", sglang_kernel="1")]
    assert options.server_options(on_gpus(*replay), None, "", 0)["moe_runner_backend"] == "triton"
    hiding = on_gpus(*replay, "rollout.sglang_args.moe-runner-backend=flashinfer_trtllm")
    with pytest.raises(ConfigError, match="does not report them"):
        options.check_sglang(hiding)


def test_http2_is_accepted_with_a_warning_and_not_passed_on(sglang_with, monkeypatch):
    monkeypatch.setattr(options, "_check_arguments", lambda _: None)  # which needs the real SGLang
    given = "rollout.sglang_args={enable-http2: true, page_size: 16}"
    config = on_gpus(SGLANG, sglang_with(sglang="1.0.1", sglang_kernel="1"), given)
    words = options.as_arguments(options.server_options(config, None, "", 0))
    assert "page-size" in str(words) and "http2" not in str(words)
    assert any("enable_http2 is not passed on" in line for line in options.check_sglang(config))


@pytest.fixture
def idle_server(tmp_path):
    """This server's process runs a short computation in a child, and then sleeps."""
    work = "import time\nwhile time.process_time() < 0.2: pass"
    python = script(tmp_path / "python", f"read; {sys.executable} -c '{work}'; echo done; sleep 60")
    config = on_gpus(SGLANG, f"rollout.sglang_python={python}", "faults.frozen_s=1")
    (tmp_path / "config.json").write_text('{"model_type": "qwen3"}')
    started = server.Server(config, None, tmp_path, tmp_path, tmp_path / "log", seed=0)
    while "done" not in (tmp_path / "log").read_text():
        started.check(owes_answer=False)
    yield started
    started.stop()


def test_a_server_that_compiles_is_not_taken_for_frozen(idle_server, monkeypatch):
    assert idle_server._cpu_seconds() > 0.15, "a compiler that has ended still counts"
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    for _ in range(5):
        idle_server.check(owes_answer=True)
    idle_server.note_tokens()
    with pytest.raises(RuntimeError, match="frozen"):
        idle_server.check(owes_answer=True)


def test_a_replica_refuses_shared_memory_that_cannot_hold_the_weights(task, monkeypatch):
    config = on_gpus(*task)
    spec = SimpleNamespace(model=SimpleNamespace(architecture=open_architecture(config.model)))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=1000))
    with pytest.raises(RunError, match="--shm-size"):
        check_room_to_stage(SimpleNamespace(spec=spec, config=config, staging="/dev/shm"))


def test_the_image_has_infiniband_one_cudnn_and_wandb_and_ends_with_imports():
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    first, *middle, last = [line for line in lines if line and not line.startswith("#")]
    assert "cudnn" not in first
    for word in ("libibverbs1", "ibverbs-providers", "librdmacm1", "CUDNN_HOME=", ",wandb"):
        assert word in " ".join(middle)
    program = subprocess.check_output(["sh", "-c", last.replace("RUN python -c", "printf %s")])
    assert {"transformer_engine.pytorch", "sglang", "wandb"} < set(
        compile(program, "", "exec").co_names
    )
