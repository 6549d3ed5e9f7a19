"""`asyncrl doctor` on one machine, and its verdicts. test_slurm.py has it on three nodes."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from asyncrl import RunError, load_config
from asyncrl.cli.slurm_task import slurm_task
from asyncrl.commands.doctor import begin_examination, machine
from asyncrl.commands.doctor.devices import judge_devices, judge_links
from asyncrl.commands.doctor.job import examine_this_node, read_findings
from asyncrl.commands.doctor.miniature import make_miniature
from asyncrl.commands.doctor.probe import FULL_SIZE, Device, Link, transport_in
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.hosts import HostNeeds
from asyncrl.launch.ray.node import NodeSpec, RayNode
from asyncrl.launch.ray.quiet import write_token
from asyncrl.launch.signals import STOP_SIGNALS
from asyncrl.models.architecture import weight_bytes
from tests.conftest import command
from tests.support.cluster import require_namespaces
from tests.test_slurm_script import ROOT, SHAPES, model_without_weights

STAGES = ["sample", "train", "publish", "save", "resume", "export"]


def failures_in(output):
    return {x["name"]: x["detail"] for x in json.loads(output)["checks"] if not x["ok"]}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["embedded", pytest.param("sglang", marks=pytest.mark.extended)])
def test_this_machine_passes(task, tmp_path, sglang_python, engine):
    result = command("doctor", *task, f"rollout.engine={engine}", f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line.split()[:2] for line in result.stdout.splitlines()]
    assert lines[-6:] == [["passed", stage] for stage in STAGES]
    left = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(left) == [".lock", "doctor.json"]


@pytest.mark.slow
def test_each_planted_fault_is_named(task, tmp_path, sglang_python):
    require_namespaces()
    (tmp_path / "tmp").mkdir()
    plant = "mount -t tmpfs -o size=64m none /dev/shm && mount -t tmpfs -o noexec none tmp"
    doctor = [sys.executable, "-m", "asyncrl", "doctor", *task, "--json"]
    doctor += ["rollout.engine=sglang", "run.device=cuda"]
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-c", f'{plant} && exec "$@"', "-", *doctor],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        cwd=tmp_path,
        capture_output=True,
    )
    failed = failures_in(result.stdout)
    assert (result.returncode, list(failed)) == (1, ["sglang", "/dev/shm", "temporary folder"])
    assert "is built for a CPU" in failed["sglang"]
    assert "has 64 MiB free" in failed["/dev/shm"]
    assert "mounted noexec" in failed["temporary folder"]


@pytest.mark.slow
def test_a_job_with_the_wrong_sglang_is_not_even_submitted(cli, task, sglang_python):
    settings = ["rollout.engine=sglang", "run.device=auto"]
    code, output, _ = cli("doctor", *task, *settings, "--submit", "--json")
    assert (code, list(failures_in(output))) == (1, ["sglang"])


@pytest.mark.slow
def test_the_nodes_of_a_ray_cluster_are_examined(task, tmp_path, monkeypatch):
    write_token(token := tmp_path / "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(token))
    with ExitStack() as stack:
        node = RayNode(NodeSpec("127.0.0.1", 1, 0, str(token)), tmp_path / "log")
        address = stack.enter_context(closing(node)).wait_for_address()
        settings = ["run.launcher=ray", f"cluster.address={address}", f"run.dir={tmp_path}"]
        result = command("doctor", *task, *settings, "--json")
    assert "file locks" in [check["name"] for check in json.loads(result.stdout)["checks"]]
    assert list(failed := failures_in(result.stdout)) == ["devices"]
    assert "It needs 2 CPUs" in failed["devices"]


def test_a_layout_that_no_machine_could_run_is_a_bad_setting(cli, task):
    code, _, error = cli("doctor", *task, "learner.pipeline_parallel=3")
    assert (code, "more than the model's 2 layers" in error) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", list(SHAPES)[::2])
def test_a_recipes_miniature_keeps_its_layout(task, task_folder, tmp_path, sglang_python, recipe):
    model = model_without_weights(tmp_path / "large", task_folder / "model", SHAPES[recipe])
    case = begin_examination(
        load_config(ROOT / f"configs/{recipe}.yaml", [f"model.path={model}"]), True
    )
    small = preflight(make_miniature(case.config, case.source, tmp_path), "check")
    large, shrunk = case.source.architecture, small.model.architecture
    for side in ("heads", "kv_heads", "head_size", "experts", "vocab_size"):
        assert getattr(shrunk, side) == getattr(large, side)
    assert weight_bytes(shrunk, "bfloat16") < 100e6
    assert small.config.learner.ranks == case.config.learner.ranks
    assert small.config.rollout.replicas == case.config.rollout.replicas


def test_a_lock_that_does_not_hold(tmp_path):
    with pytest.raises(RunError, match="does not reach this one"):
        machine.check_locks(tmp_path / "held by nobody")


def test_too_little_memory_in_the_job(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    assert "may use 512 MiB" in machine.check_host_memory(HostNeeds(2**28, 2**30, 0, 0))
    with pytest.raises(RunError, match="Ask for more memory"):
        machine.check_host_memory(HostNeeds(2**30, 2**31, 0, 0))


def test_a_disk_that_is_too_slow_or_too_small(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "MOST_WRITTEN_BYTES", 1)
    needs = HostNeeds(0, 0, 0, checkpoint=2**56)
    settings = [f"run.dir={tmp_path}/.doctor/doctor-1"]
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(RunError, match=r"Raise slurm\.lead_s"):
        machine.check_disk(load_config(None, settings), needs, tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID")
    with pytest.raises(RunError, match="holds 3 checkpoints"):
        machine.check_disk(load_config(None, [*settings, "eval.every_steps=0"]), needs, tmp_path)
    evaluated = load_config(None, [*settings, "data.eval=arithmetic"])
    with pytest.raises(RunError, match="holds 4 checkpoints"):  # with the best
        machine.check_disk(evaluated, needs, tmp_path)
    for step in range(4):  # a run that has them already needs no more room
        (tmp_path / "checkpoints" / f"step-{step:06d}").mkdir(parents=True)
    assert "A node writes" in machine.check_disk(evaluated, needs, tmp_path)


@pytest.mark.parametrize("flags", [[], ["--submit"]])
def test_a_run_folder_that_cannot_be_made_fails(cli, task, tmp_path, flags):
    (tmp_path / "file").touch()
    code, output, _ = cli("doctor", *task, f"run.dir={tmp_path}/file/run", "--json", *flags)
    assert (code, list(failures_in(output))) == (1, ["run folder"])


def test_a_missing_ray_is_named_before_its_cluster_is_tried(cli, task, monkeypatch):
    monkeypatch.setattr("asyncrl.launch.preflight.versions._version_of", lambda _: None)
    settings = ["run.launcher=ray", "cluster.address=127.0.0.1:1"]
    code, output, _ = cli("doctor", *task, *settings, "--json")
    assert (code, list(failures_in(output))) == (1, ["packages"])


def test_a_node_that_cannot_see_the_model_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "import_error", lambda *_: None)
    config = load_config(None, [f"model.path={tmp_path}/absent", "run.device=cpu"])
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        examine_this_node(config, tmp_path)
    ((_, finding),) = map(json.loads, capsys.readouterr().out.splitlines())
    assert (finding["ok"], f"{tmp_path}/absent" in finding["detail"]) == (False, True)


@pytest.mark.parametrize("interrupt", [signal.raise_signal, signal.default_int_handler])
def test_a_job_that_is_out_of_time_asks_for_no_requeue(tmp_path, monkeypatch, interrupt):
    """The signal comes outside the rehearsal's run, or that run takes it and is interrupted."""
    arguments = [signal.SIGUSR1] + [None] * (interrupt is signal.default_int_handler)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.setattr("asyncrl.commands.doctor.job.drive", lambda *_: interrupt(*arguments))
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with pytest.raises(SystemExit, match=r"raise slurm\.time"):
            slurm_task("doctor", tmp_path, ["model.path=a", "data.train=b", "run.dir=c"])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def test_a_gpu_that_is_wrong_or_slow_is_named():
    sound = [Device("a", f"GPU {n}", "H100", 1, True, 7e14, FULL_SIZE) for n in range(3)]
    assert "700 TFLOP/s" in judge_devices(sound)
    with pytest.raises(RunError, match="GPU 0 of b multiplies wrongly"):
        judge_devices([*sound, replace(sound[0], host="b", is_right=False)])
    with pytest.raises(RunError, match="GPU 0 of b has 30% of the others' speed"):
        judge_devices([*sound, replace(sound[0], host="b", flops=2.1e14)])
    with pytest.raises(RunError, match="has 1% of"):  # too slow to get to the full size
        judge_devices([*sound, replace(sound[0], flops=5e12, size=FULL_SIZE // 2)])


def test_nccl_on_tcp_beside_infiniband_fails():
    def links(network, rate, has_adapters):
        transport = transport_in(f"a:1:1 [0] NCCL INFO Using network {network}\na:1:1 [0] more")
        return [Link(host, True, rate, transport, has_adapters) for host in "ab"]

    assert "2 nodes moves 90.00 GB/s over IB." in judge_links(links("IB", 9e10, True), "cuda")
    assert "over Socket" in judge_links(links("Socket", 3e9, False), "cuda")
    with pytest.raises(RunError, match="libibverbs1"):
        judge_links(links("Socket", 3e9, True), "cuda")
    with pytest.raises(RunError, match="a faster network"):
        judge_links(links("Socket", 1e8, False), "cuda")


def test_a_node_that_does_not_answer_fails(tmp_path):
    line = json.dumps(["a", {"name": "disk", "ok": True, "detail": "fast"}])
    (tmp_path / "findings").write_text(f"a prologue's greeting\n{line}\n")
    disk, nodes = read_findings(tmp_path / "findings", nodes=2)
    assert (disk.ok, nodes.ok) == (True, False)
    assert "Of 2 nodes, only these could run asyncrl: a." in nodes.detail
