"""The ray launcher on one machine: what it contacts, and where it puts each role."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from asyncrl.launch.ray.connect import JOB_ADDRESS, JOB_TOKEN
from asyncrl.launch.ray.node import NodeSpec, RayNode
from asyncrl.launch.ray.quiet import write_token
from tests.conftest import assert_sound, command
from tests.support.audit import read_jsonl
from tests.support.cluster import addresses_in, require_namespaces
from tests.support.tiny import make_model
from tests.test_compare import SHORTER
from tests.test_teacher_runs import assert_holds_the_teachers_values

pytestmark = pytest.mark.slow
RECIPE = Path(__file__).parents[1] / "configs" / "qwen2.5-math-7b-64gpu.yaml"


def train_on_its_own_ray(task, tmp_path):
    """Train for three steps, and check that no address but loopback was tried."""
    require_namespaces("strace")
    no_network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", "trace"]
    train = [sys.executable, "-m", "asyncrl", "train", *task, "run.launcher=ray", "run.steps=3"]
    # strace returns only when every process that it follows has ended.
    subprocess.run([*no_network, *trace, *train, "run.dir=run"], cwd=tmp_path, check=True)
    assert_sound(tmp_path / "run")
    traced = (tmp_path / "trace").read_text()
    assert {"127.0.0.1"} <= addresses_in(traced) <= {"127.0.0.1", "::1"}
    assert "htons(53)" not in traced


def test_a_run_on_its_own_ray_tries_no_address_but_loopback(task, tmp_path):
    train_on_its_own_ray(task, tmp_path)


@pytest.mark.extended
def test_a_served_teacher_and_a_judge_of_groups_work_together(task, tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=5)
    judge = ["reward.fn=compare", f"reward.args.fn={SHORTER}:shorter"]
    train_on_its_own_ray([*task, f"algo.teacher={teacher}", "teacher.replicas=2", *judge], tmp_path)
    assert_holds_the_teachers_values(tmp_path / "run", teacher)
    for row in read_jsonl(tmp_path / "run" / "metrics.jsonl"):
        assert (row["devices"], row["reward/mean"]) == (4, pytest.approx(0.5))


PLACE = """
import json, sys
from asyncrl import ConfigError, load_config
from asyncrl.launch.janitor import Janitor
from asyncrl.run import open_launcher

config = load_config(sys.argv[1], sys.argv[2:])
with open_launcher(config, None, Janitor()) as launcher:
    import ray
    launcher.reserve(config.rollout.replicas)
    found = {}
    for kind, count in (("learner", config.learner.ranks), ("rollout", config.rollout.replicas)):
        for index in range(count):
            actor = launcher.client_of(kind, index).actor
            environment = ray.get(actor.environment.remote(kind, index))
            node = ray.get(actor.locate.remote()).node_id
            found[f"{kind}-{index}"] = {"node": node} | environment
    try:
        launcher.reserve(config.rollout.replicas + 1)
    except ConfigError as error:
        found["one more"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Yield a function that starts nodes of 8 declared GPUs, and places the recipe on them."""
    token = tmp_path / "token"
    write_token(token)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def place(count, *overrides, is_a_job=False):
        head = None
        for _ in range(count):
            node = RayNode(NodeSpec("127.0.0.1", 0, 8, str(token), head), tmp_path / "log")
            head = nodes.enter_context(closing(node)).wait_for_address()
        words = [sys.executable, "-c", PLACE, RECIPE, f"cluster.address={head}", *overrides]
        environment = os.environ | {"RAY_AUTH_TOKEN_PATH": str(token)}
        environment |= {JOB_ADDRESS: head, JOB_TOKEN: str(token)} if is_a_job else {}
        return head, json.loads(subprocess.check_output(words, env=environment).splitlines()[-1])

    with ExitStack() as nodes:
        yield place


@pytest.mark.extended
@pytest.mark.parametrize("spare", [0, 1])
def test_small_teachers_leave_room_for_large_replicas(place, spare):
    layout = ["learner.tensor_parallel=4", "learner.pipeline_parallel=1", "learner.data_parallel=1"]
    layout += ["rollout.tensor_parallel=8", "rollout.replicas=1"]
    layout += ["algo.teacher=/model", "teacher.replicas=2"]
    _, found = place(2 + spare, *layout, is_a_job=bool(spare))
    assert "one more" not in found if spare else "2 for teachers" in found["one more"]
    assert found["rollout-0"]["node"] != found["learner-0"]["node"]


def test_the_64_gpu_recipe_on_a_cluster_with_declared_gpus(tmp_path, task, monkeypatch, place):
    head, found = place(8, "cluster.learner_env.SIDE=1")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    joining = [*task, "run.launcher=ray", f"run.dir={tmp_path / 'run'}", f"cluster.address={head}"]
    stranger = command("train", *joining)
    assert (stranger.returncode, "cannot join Ray" in stranger.stderr) == (2, True)

    shortage = found.pop("one more")
    assert "needs 68 GPUs" in shortage
    assert "The cluster has 64" in shortage
    taken = []
    for name, role in found.items():
        kind, _, index = name.partition("-")
        gpus = role["CUDA_VISIBLE_DEVICES"].split(",")
        assert role.get("SIDE") == ("1" if kind == "learner" else None)
        if kind == "learner":
            gpus = [gpus[int(role["LOCAL_RANK"])]]
            assert gpus == [str(int(index) % 8)]
            assert role["node"] == found[f"learner-{int(index) // 8 * 8}"]["node"]
        else:
            assert gpus in (list("0123"), list("4567"))
        taken += [(role["node"], gpu) for gpu in gpus]
    assert len(taken) == len(set(taken)) == 64
