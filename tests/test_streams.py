"""Streams survive their way from the rollouter to the samples files, and objectives name them."""

import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from asyncrl import ConfigError, RunError, load_config
from asyncrl.algo.load import check_algo
from asyncrl.algo.needs import needs_of
from asyncrl.algo.streams import all_streams, reference_logprobs, routes
from asyncrl.config.algo import LOSSES, LossNeeds
from asyncrl.records.samples import read_groups, write_samples
from asyncrl.rollout import running_task
from asyncrl.rollout.engines import check_reports_streams
from asyncrl.tasks.envs.episodes import Episodes
from asyncrl.trajectory import Trajectory
from asyncrl.wire import messages as m
from tests.made_up import LOSSES_FILE, made_up_streams_visible
from tests.made_up.rollouts import fingerprints, new_queue, restarted, run_replica
from tests.support.tiny import make_model
from tests.test_render import TURNS, renderer_with

MODEL = SimpleNamespace(layers=2, experts_per_token=3)
EPISODE = """
async def play(row, generate):
    first = await generate(generate.prompt)
    await generate([*generate.prompt, *first.tokens, 50, 51])
"""


@pytest.fixture
def config(task, task_folder, monkeypatch):
    """These settings give one response, which has the made-up stream and the routes."""
    monkeypatch.setattr(running_task, "STREAM_PART_BYTES", 12)  # not a whole number of tokens
    settings = [f"model.path={task_folder / 'model'}", f"algo.loss={LOSSES_FILE}:policy_gradient"]
    settings += ["batch={prompts: 1, samples_per_prompt: 1}", "run.steps=1"]
    with made_up_streams_visible():
        yield load_config(None, [*settings, "rollout.chunk_tokens=2", "learner.replay_routing=on"])


def assert_has_streams_of(queue, tokens):
    ((response,),) = [group.trajectories for group in queue.hand_out()]
    assert list(response.tokens) == tokens
    assert all_streams()["fingerprint"].decode(response, MODEL).tolist() == fingerprints(tokens)
    assert response.streams["routes"] == bytes([3, 7, 10, *tokens[:-1]])


def is_last_chunk(message):
    return isinstance(message, m.Chunk) and message.finish is not None


@pytest.mark.parametrize(
    "is_lost_at",
    [
        lambda message: isinstance(message, m.StreamPart),
        lambda message: isinstance(message, m.StreamPart) and message.offset > 0,
        is_last_chunk,
    ],
    ids=["before its streams", "within a stream", "after its streams"],
)
@pytest.mark.parametrize("rest", [[30], [30, 31], [30, 31, 32]], ids=["shorter", "same", "longer"])
def test_a_continued_response_gets_new_streams(config, is_lost_at, rest):
    queue = new_queue(config)
    run_replica(config, queue, [[20, 21, 22, 23]], is_lost_at=is_lost_at)
    queue = restarted(config, queue)
    run_replica(config, queue, [rest])
    assert_has_streams_of(queue, [20, 21, *rest])


def test_a_response_that_lacks_only_its_score_keeps_its_streams(config):
    queue = new_queue(config)
    run_replica(config, queue, [[20, 21, 22]], is_lost_at=lambda x: isinstance(x, m.Scored))
    queue = restarted(config, queue)
    arrived = run_replica(config, queue, [])
    assert not any(isinstance(message, m.StreamPart) for message in arrived)
    assert_has_streams_of(queue, [20, 21, 22])


def test_an_episode_that_begins_again_has_only_its_new_streams(config, tmp_path):
    (tmp_path / "episode.py").write_text(EPISODE)
    config.env.fn, queue = f"{tmp_path / 'episode.py'}:play", new_queue(config)
    with closing(Episodes(config.env, renderer_with(TURNS), start_s=30)) as episodes:
        run_replica(config, queue, [[20, 21, 22], [23, 24]], episodes, is_lost_at=is_last_chunk)
        assert queue.by_id[0].trajectories[0].streams.keys() == {"fingerprint", "routes"}
        run_replica(config, queue, [[30], [31]], episodes)
    assert_has_streams_of(queue, [30, 50, 51, 31])


STOPS_AT_A_STRING = """
async def play(row, generate):
    first = await generate(generate.prompt, stop="w16")
    await generate([*generate.prompt, *first.tokens, 50], stop="w26")
"""


@pytest.mark.parametrize("surplus", [[], [40], [40] * 9])
def test_a_turn_that_is_cut_at_a_stop_string_keeps_its_routes(config, tmp_path, surplus):
    (tmp_path / "episode.py").write_text(STOPS_AT_A_STRING)
    config.env.fn, queue = f"{tmp_path / 'episode.py'}:play", new_queue(config)
    one_byte_a_token = {"num_hidden_layers": 1, "num_experts_per_tok": 1}
    config.model.path = str(make_model(tmp_path / "model", "qwen3_moe", **one_byte_a_token))
    with closing(Episodes(config.env, renderer_with(TURNS), start_s=30)) as episodes:
        run_replica(config, queue, [[20, 21, *surplus], [30, 31, *surplus]], episodes)
    assert_has_streams_of(queue, [20, 21, 50, 30, 31])


def test_the_samples_have_a_column_for_each_stream_and_older_files_are_read(config, tmp_path):
    queue, path = new_queue(config), tmp_path / "step.parquet"
    run_replica(config, queue, [[20, 21]])
    (group,) = queue.hand_out()
    write_samples(path, 1, [group])
    assert read_groups(path)[0].trajectories[0].streams == group.trajectories[0].streams
    table = pq.read_table(path)
    assert table["routes"].to_pylist() == [bytes([3, 7, 10, 20])]
    assert "reference_logprobs" not in table.column_names
    pq.write_table(table.drop_columns(["fingerprint", "routes"]), path)
    assert read_groups(path)[0].trajectories[0].streams == {}


def test_tokens_without_a_value_get_the_fill_value():
    # The bytes end within the third token, as they may if a part was lost.
    response = Trajectory(streams={"routes": bytes([255] * 6 + [1] * 6 + [2])})
    response.extend([5, 6, 7], [0.0] * 3, version=0)
    values = routes.STREAM.values_of(response, 1, MODEL)
    assert values.shape == (4, 2, 3)
    assert values[:, 1, 2].tolist() == [255, 1, -1, -1]


def test_a_stream_that_cannot_work_is_refused(monkeypatch, tmp_path):
    with pytest.raises(RunError, match=r"routes must give values of shape \(4, 2, 3\), not \(4,\)"):
        routes.STREAM.encode([0] * 4, 4, MODEL)
    with pytest.raises(ConfigError, match="routes, which the embedded engine does not report"):
        check_reports_streams(load_config(None, ["learner.replay_routing=true"]))
    with pytest.raises(ValueError, match="must cover the prompt"):
        replace(routes.STREAM, covers_prompt=False)
    with pytest.raises(ValueError, match="has values only for sampled tokens"):
        replace(reference_logprobs.STREAM, covers_prompt=True)
    for name, message in [("reward", "have such a column"), ("reference_logprobs", "Two modules")]:
        monkeypatch.setattr(routes, "STREAM", replace(routes.STREAM, name=name))
        with pytest.raises(RunError, match=message):
            write_samples(tmp_path / "step.parquet", 1, [])


@pytest.mark.parametrize(
    ("setting", "streams", "passes_without_advantage"),
    [
        ("algo.preset=dapo", [], False),
        ("algo.entropy_coef=0.1", [], True),
        ("algo.loss=own.py:loss", [], True),
        ("algo.kl_coef=0.1", ["reference_logprobs"], True),
        ("learner.replay_routing=true", ["routes"], False),
    ],
)
def test_what_the_settings_need(setting, streams, passes_without_advantage):
    needs = needs_of(load_config(None, [setting]))
    assert [stream.name for stream in needs.streams] == streams
    assert (needs.needs_pass(0.0), needs.needs_pass(-0.5)) == (passes_without_advantage, True)
    assert needs.has_reference == ("reference_logprobs" in streams)
    assert needs.shares_prefixes == ("routes" not in streams)
    assert not needs.keeps_groups_together


def test_what_a_loss_declares(monkeypatch):
    monkeypatch.setitem(LOSSES, "pairs", LossNeeds(("reference_logprobs",), whole_groups=True))
    needs = needs_of(load_config(None, ["algo.loss=pairs"]))
    assert (needs.has_reference, needs.keeps_groups_together, needs.needs_pass(0)) == (True,) * 3
    with pytest.raises(ConfigError, match="a loss that compares responses needs whole ones"):
        load_config(None, ["algo.loss=pairs", "staleness.overdue=split"])
    monkeypatch.setitem(LOSSES, "pairs", LossNeeds(("absent",)))
    with pytest.raises(ConfigError, match="needs the stream absent"):
        needs_of(load_config(None, ["algo.loss=pairs"]))


def test_the_trial_of_a_loss_gets_the_streams_that_the_settings_want(tmp_path):
    (tmp_path / "own.py").write_text(
        "def kl(tokens):\n"
        "    return (tokens.logprobs - tokens.streams['reference_logprobs']) * (tokens.ids > 0)\n"
        "def experts(tokens):\n"
        "    return tokens.logprobs * tokens.streams['routes'][:, 1, 2]\n"
    )
    for loss, setting in [("kl", "algo.kl_coef=0.1"), ("experts", "learner.replay_routing=true")]:
        chosen = f"algo.loss={tmp_path / 'own.py'}:{loss}"
        wanting, plain = load_config(None, [chosen, setting]), load_config(None, [chosen])
        check_algo(wanting, MODEL)
        with pytest.raises(ConfigError, match="KeyError"):
            check_algo(plain, MODEL)


def test_the_queue_and_the_sglang_rollouter_find_the_streams_without_torch():
    program = (
        "import sys, asyncrl.queue.server, asyncrl.rollout.main\n"
        "import asyncrl.rollout.engines.sglang.engine\n"
        "from asyncrl.algo.needs import needs_of\n"
        "config = asyncrl.load_config(None, ['algo.kl_coef=1', 'learner.replay_routing=true'])\n"
        "print(len(needs_of(config).streams), 'torch' in sys.modules)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2 False\n"
