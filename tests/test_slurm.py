"""Jobs on a real three-node Slurm, with Ray inside it."""

import json
import re

import pytest

from tests.conftest import assert_sound
from tests.support.audit import read_jsonl
from tests.support.chats import TEMPLATE, random_chats, write_rows
from tests.support.cluster import ASYNCRL, Cluster, Job, wait_until
from tests.support.tiny import make_model
from tests.test_teacher_runs import assert_holds_the_teachers_values

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The wildcards mean this node: the C library tries them as it sorts addresses to listen on.
INSIDE = {"127.0.0.1", "::1", "0.0.0.0", "::", *(f"10.77.0.{n}" for n in (1, 11, 12, 13))}
STEPS = 100


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("slurm"))
    yield cluster
    cluster.close()


@pytest.fixture
def hurry(tmp_path):
    """Until this file exists, steps are slow, so that the run outlasts what a test does to it."""
    return tmp_path / "hurry"


@pytest.fixture
def submit(cluster, task, task_folder, tmp_path, hurry):
    (tmp_path / "paced.py").write_text(
        (task_folder / "reward.py").read_text() + "import os, time\n"
        "def paced(solution_str):\n"
        f"    time.sleep(0 if os.path.exists({str(hurry)!r}) else 0.15)\n"
        "    return compute_score(None, solution_str, None, None)\n"
    )
    common = [*task, f"reward.fn={tmp_path / 'paced.py'}:paced", "reward.max_workers=1"]
    common += ["cluster.gpus_per_node=1", "learner.lr=1e-5", f"run.steps={STEPS}"]
    jobs = []

    def submit(*overrides, command="slurm"):
        jobs.append(Job(cluster, tmp_path / "it's a $run 100%", [*common, *overrides], command))
        return jobs[-1]

    yield submit
    cluster.run("scancel", jobs[-1].id)
    wait_until(lambda: not cluster.leftovers(), lambda: cluster.leftovers(), timeout_s=60)
    wait_until(lambda: not list(jobs[-1].folder.glob(".ray-*")), timeout_s=30)
    assert "10.77.0.1" in cluster.contacted()
    assert cluster.contacted() <= INSIDE


def run_to_its_end(job, hurry):
    hurry.touch()
    job.wait_until(lambda: job.field("JobState") == "COMPLETED")
    assert job.field("ExitCode") == "0:0"
    assert_sound(job.folder)


def test_a_job_with_sglang_is_requeued_at_its_time_limit_and_finishes(
    cluster, submit, hurry, sglang_python
):
    job = submit("rollout.engine=sglang", "learner.pipeline_parallel=2", "run.steps=20")
    job.train_on()
    status = json.loads(cluster.must(*ASYNCRL, "status", job.folder, "--json"))
    hosts = {role["name"]: role["host"] for role in status["roles"]}
    assert len({hosts["learner-0"], hosts["learner-1"], hosts["rollout-0"]}) == 3
    assert status["state"] == "running"

    cluster.must("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_until(lambda: job.field("JobState") == "PENDING")
    status = json.loads(cluster.must(*ASYNCRL, "status", job.folder, "--json"))
    assert (status["state"], status["checkpoints"]) == ("queued", [status["step"]])
    assert cluster.leftovers() == []
    job.start_again_now()
    run_to_its_end(job, hurry)
    assert job.field("Restarts") == "1"
    assert f"Stopped at step {status['step']}" in job.log
    assert f"resumes after step {status['step']}" in job.log
    gaps = [row["mismatch/abs_logprob_gap"] for row in read_jsonl(job.folder / "metrics.jsonl")]
    assert max(gaps) < 0.01


def test_replicas_come_and_go_and_one_is_cut_off(cluster, submit, hurry):
    job = submit("slurm.spare_nodes=1", "faults.frozen_s=4", "cluster.interface=eth0")
    job.train_on()
    refused = cluster.run(*ASYNCRL, "set", job.folder, "rollout.replicas=3")
    assert refused.returncode == 2
    assert "needs 4 CPUs" in refused.stderr
    assert "The cluster has 3" in refused.stderr
    cluster.must(*ASYNCRL, "set", job.folder, "rollout.replicas=2")
    job.wait_until(lambda: job.hosts().get("rollout-1"))
    job.train_on()

    cable = job.hosts()["rollout-0"].replace("node", "cable")
    cluster.must("ip", "link", "set", cable, "down")
    job.wait_until(lambda: job.status()["restarts"] == 1)
    cut_at = job.status()["step"]
    job.wait_until(lambda: job.status()["step"] >= cut_at + 3)
    cluster.must("ip", "link", "set", cable, "up")
    job.train_on()

    cluster.must(*ASYNCRL, "set", job.folder, "rollout.replicas=1")
    job.wait_until(lambda: "rollout-1" not in job.hosts())
    assert job.status()["step"] < STEPS
    run_to_its_end(job, hurry)
    assert [row["role"] for row in read_jsonl(job.folder / "restarts.jsonl")] == ["rollout-0"]


def test_a_dead_node_requeues_the_job_and_scancel_leaves_nothing(cluster, submit):
    job = submit("checkpoint.every_steps=2")
    job.train_on(4)
    node = job.hosts()["rollout-0"]
    cluster.must("scontrol", "update", f"nodename={node}", "state=down", "reason=test")
    job.wait_until(lambda: job.field("JobState") == "PENDING")
    job.start_again_now()
    job.wait_until(lambda: "resumes after step" in job.log)
    job.wait_until(lambda: job.hosts().get("rollout-0") not in (None, node))
    cluster.must("scontrol", "update", f"nodename={node}", "state=resume")
    job.train_on()

    cluster.must("scancel", job.id)
    job.wait_until(lambda: job.field("JobState") == "CANCELLED")
    assert job.field("Restarts") == "1"


def test_a_replica_spans_nodes_and_stop_ends_the_job(cluster, submit, sglang_python):
    job = submit(
        "rollout.engine=sglang",
        "rollout.tensor_parallel=2",
        "staleness.max_lag=0",
        "learner.lr=1e-2",
    )
    job.train_on()
    assert job.hosts()["rollout-0"] != job.hosts()["rollout-0-node-1"]
    assert "The run stopped at step" in cluster.must(*ASYNCRL, "stop", job.folder)
    job.wait_until(lambda: job.field("JobState") == "COMPLETED")
    for row in read_jsonl(job.folder / "metrics.jsonl"):
        assert (row["mismatch/abs_logprob_gap"] or 0) < 1e-4


@pytest.mark.extended
def test_a_benchmark_is_submitted(cluster, submit, hurry):
    hurry.touch()
    job = submit("--steps=2", "--warmup=1", "--lengths=p10=9,p90=9", command="bench")
    job.wait_until(lambda: job.field("JobState") == "COMPLETED")
    result = json.loads((job.folder / "bench.json").read_text())
    assert result["synchronous"]["tokens"] == result["configured"]["tokens"] == 2 * 8 * 9
    assert "Speed-up" in job.log


@pytest.mark.extended
def test_a_teacher_serves_a_replica_that_joins_on_another_node(cluster, submit, hurry, tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=5)
    job = submit(f"algo.teacher={teacher}", "cluster.gpus_per_node=2", "run.steps=40")
    job.train_on()
    cluster.must(*ASYNCRL, "set", job.folder, "rollout.replicas=2")
    job.wait_until(lambda: job.hosts().get("rollout-1"))
    job.train_on()
    hosts = job.hosts()
    assert {hosts["rollout-0"], hosts["rollout-1"]} != {hosts["teacher-0"]}
    assert f"teacher-0   {hosts['teacher-0']} pid" in cluster.must(*ASYNCRL, "status", job.folder)

    (pid,) = [role["pid"] for role in job.status()["roles"] if role["name"] == "teacher-0"]
    cluster.must("kill", "-KILL", pid)
    job.wait_until(lambda: job.status()["restarts"] == 1)
    run_to_its_end(job, hurry)
    assert_holds_the_teachers_values(job.folder, teacher)


@pytest.mark.extended
def test_a_supervised_job_is_requeued_and_finishes(cluster, submit, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", random_chats(10))
    settings = [f"data.train={chats}", f"data.eval={chats}", f"data.chat_template={TEMPLATE}"]
    job = submit("--sft", *settings, "learner.data_parallel=2", "run.steps=300")
    job.train_on()
    hosts = job.hosts()
    assert (sorted(hosts), len(set(hosts.values()))) == (["learner-0", "learner-1", "queue"], 2)
    cluster.must("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_until(lambda: job.field("JobState") == "PENDING")
    job.start_again_now()
    job.wait_until(lambda: job.field("JobState") == "COMPLETED")
    assert (job.field("ExitCode"), "resumes after step" in job.log) == ("0:0", True)
    first, *_, last = read_jsonl(job.folder / "evals.jsonl")
    assert (last["version"], last["loss"] < first["loss"]) == (300, True)
    assert "does not use" not in job.log


def test_a_job_that_fails_says_why_and_has_the_runs_exit_code(cluster, submit):
    job = submit("cluster.interface=lo")
    job.wait_until(lambda: job.field("JobState") == "FAILED")
    assert job.field("ExitCode") == "1:0"
    assert "which no other node can reach" in job.log


def test_a_job_asks_for_all_memory_if_no_node_has_the_estimate(cluster, task, tmp_path):
    settings = [*task, "staleness.max_lag=10000000000"]
    result = cluster.run(*ASYNCRL, "slurm", *settings, f"run.dir={tmp_path / 'run'}", "--submit")
    assert "the job asks for all of each node's" in result.stderr
    assert "#SBATCH --mem=0\n" in (tmp_path / "run/job.sbatch").read_text()
    cluster.run("scancel", re.search(r"Submitted job (\d+)", result.stdout)[1])
    wait_until(lambda: not cluster.run("squeue", "--noheader").stdout and not cluster.leftovers())


def doctor(cluster, task, folder, *overrides, environment=()):
    """On all three nodes. Gives the exit code, and the details of what passed and what failed."""
    settings = [*task, "cluster.gpus_per_node=1", "learner.pipeline_parallel=2", *overrides]
    words = [*ASYNCRL, "doctor", *settings, f"run.dir={folder}", "--submit", "--json"]
    result = cluster.run("env", *environment, *words)
    assert result.stdout, result.stderr
    checks = json.loads(result.stdout)["checks"]
    wait_until(lambda: not cluster.leftovers(), lambda: cluster.leftovers(), timeout_s=60)
    assert cluster.contacted() <= INSIDE
    passed, failed = ({x["name"]: x["detail"] for x in checks if x["ok"] == ok} for ok in (1, 0))
    return result.returncode, passed, failed


@pytest.mark.parametrize("engine", ["embedded", pytest.param("sglang", marks=pytest.mark.extended)])
def test_the_doctor_passes_on_three_nodes(cluster, task, tmp_path, sglang_python, engine):
    code, passed, failed = doctor(cluster, task, tmp_path / "a $run", f"rollout.engine={engine}")
    assert (code, failed) == (0, {})
    assert "All 3 nodes pass" in passed["file locks"]
    assert "across 3 nodes" in passed["network"]
    assert {"sample", "train", "publish", "save", "resume", "export"} < passed.keys()


def test_the_doctor_names_each_nodes_fault(cluster, task, tmp_path):
    for name in ("tmp", "runs"):
        (tmp_path / name).mkdir()
    with (
        cluster.mounted("node1", "/dev/shm", "size=64m"),
        cluster.mounted("node2", tmp_path / "tmp", "noexec"),
        cluster.mounted("node3", tmp_path / "runs"),
    ):
        environment = [f"TMPDIR={tmp_path / 'tmp'}"]
        code, _, failed = doctor(cluster, task, tmp_path / "runs", environment=environment)
    assert (code, sorted(failed)) == (1, ["/dev/shm", "run folder", "temporary folder"])
    assert failed["/dev/shm"].startswith("On node1: /dev/shm has 64 MiB free")
    assert re.match(r"On node2: .* is mounted noexec", failed["temporary folder"])
    assert failed["run folder"].startswith("On node3: The run folder is not visible")


def test_the_doctor_names_a_first_node_that_cannot_see_the_folder(cluster, task, tmp_path):
    with cluster.mounted("node1", tmp_path):
        code, _, failed = doctor(cluster, task, tmp_path / "run")
    cluster.run("scontrol", "update", "nodename=node1", "state=resume")  # if Slurm drained it
    assert (code, list(failed)) == (1, ["run folder"])
    assert failed["run folder"].startswith("On node1: The run folder is not visible")


@pytest.mark.extended
def test_a_sweep_runs_as_jobs(cluster, task, tmp_path):
    settings = [*task, "cluster.gpus_per_node=2", "run.steps=4", f"run.dir={tmp_path}"]
    over = ["--over=staleness.lead=0,1", "--halve", "--submit"]
    assert "reached a reward" in cluster.must(*ASYNCRL, "sweep", *settings, *over)
    runs = list(tmp_path.glob("*_seed-0"))
    assert sorted(len(read_jsonl(run / "metrics.jsonl")) for run in runs) == [2, 4]
    assert sorted(len(list(run.glob("slurm-*.log"))) for run in runs) == [1, 2]
    assert (tmp_path / "report.html").exists()
