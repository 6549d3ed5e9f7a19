"""The planner, the estimates of memory, `bench` and `doctor` know of each way to learn."""

import json
from types import SimpleNamespace

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.algo.pairs import sides_of
from asyncrl.commands.bench.fixed_workload import FixedWorkload
from asyncrl.commands.bench.measure import not_in_flops, work_of
from asyncrl.commands.doctor import begin_examination
from asyncrl.commands.doctor.miniature import about_other_models, make_miniature
from asyncrl.commands.plan.costs import GPUS, Costs, estimate_costs
from asyncrl.commands.plan.fit import fit_costs
from asyncrl.commands.plan.omissions import not_counted
from asyncrl.commands.plan.outcome import Choice
from asyncrl.commands.plan.search import gpu_splits
from asyncrl.commands.plan.simulate import simulate
from asyncrl.commands.plan.workload import GroupShape, shapes_of_run
from asyncrl.launch.preflight import preflight
from asyncrl.launch.preflight.describe import describe_settings
from asyncrl.launch.preflight.hosts import host_needs
from asyncrl.launch.preflight.memory import estimate_memory
from asyncrl.models.architecture import weight_bytes
from asyncrl.models.flops import flops_of
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import write_samples
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from benchmarks.planner import QWEN3_30B
from tests.conftest import command

GAE, REMAX, DPO = "algo.advantage=gae", "algo.advantage=remax", "algo.loss=dpo"
ON_GPUS = ["run.device=cuda", *(f"{x}.dtype=bfloat16" for x in ("learner", "rollout", "weights"))]
WEIGHTS = weight_bytes(QWEN3_30B, "bfloat16")


def config_with(*settings):
    return load_config(None, list(settings))


def outcome_of(settings, workload, max_lag=0, **costs):
    known = {"decode_step_s": 0.01, "decode_token_s": 0, "context_token_s": 0, "train_token_s": 0}
    batch = f"batch={{prompts: {len(workload)}, samples_per_prompt: {len(workload[0].lengths)}}}"
    choice = Choice(1, 1, max_lag, "wait", lead=max_lag)
    return simulate(config_with(batch, *settings), Costs(**known | costs), workload, choice, 6)


def run_with(folder, settings, *groups):
    """Write a run's config, and one step's groups from each response's reward and advantage."""
    folder.config.write_text(f"{{model: {{path: a}}, data: {{train: b}}, {settings}}}")
    written = []
    for number, group in enumerate(groups):
        responses = [Trajectory(reward=reward, advantage=advantage) for reward, advantage in group]
        for response in responses:
            response.extend([7] * 4, [0.0] * 4, 0)
        written.append(Group(number, 0, 0, Prompt("", 0, Ints([7] * 6), "{}"), responses))
    write_samples(folder.samples_of(1), 1, written)


def test_the_estimate_counts_each_pass_and_when_it_runs():
    plain, dpo, gae, whitened = (
        estimate_costs(config_with(*settings), QWEN3_30B, GPUS["h200"])
        for settings in ([], [DPO], [GAE], ["algo={advantage: reinforce_pp, kl_reward_coef: 1}"])
    )
    flops = flops_of(QWEN3_30B)
    without_head = flops.layers / (flops.layers + flops.head)
    in_passes = [
        3 * seconds / plain.train_token_s
        for each in (dpo, gae, whitened)
        for seconds in (each.train_token_s, each.closing_token_s)
    ]
    assert in_passes == pytest.approx([4, 0, 3 * without_head, 3, 1, 3])
    assert gae.update_s == 2 * plain.update_s


def test_whitened_passes_do_not_overlap_with_their_steps_sampling():
    workload = [GroupShape(0, [100]), GroupShape(0, [300])]
    assert outcome_of([], workload, train_token_s=0.01).step_s == pytest.approx(3 + 3)
    assert outcome_of([GAE], workload, closing_token_s=0.01).step_s == pytest.approx(3 + 4)


def test_remax_samples_a_response_more_than_it_trains_on():
    found = outcome_of([REMAX], [GroupShape(0, [100, 100])], decode_token_s=0.01, train_token_s=0.1)
    assert found.step_s == pytest.approx(100 * (0.01 + 3 * 0.01) + 200 * 0.1)
    assert found.tokens_per_s * found.step_s == pytest.approx(200)


@pytest.mark.parametrize(("size", "share", "passed"), [(3, 1.0, 2), (8, 0.25, 2), (4, 1.0, 4)])
def test_only_paired_responses_cost_a_pass(size, share, passed):
    shape = GroupShape(0, [100] * size, with_pass=share)
    assert outcome_of([DPO], [shape], train_token_s=0.01).step_s == pytest.approx(1 + passed)
    fixed = FixedWorkload(SimpleNamespace(order=None), [shape], config_with(DPO))
    responses = [Trajectory(reward=fixed.reward_for(0, index, 0.0)) for index in range(size)]
    for response in responses:
        response.extend([7], [0.0], 0)
    assert sum(map(abs, sides_of(responses))) == passed


def test_a_benchmark_gives_remaxs_greedy_response_a_length_and_a_reward():
    shape = GroupShape(0, [5, 6, 7, 8], with_pass=0.75)
    fixed = FixedWorkload(SimpleNamespace(order=None), [shape], config_with(REMAX))
    *rewards, greedy = (fixed.reward_for(0, index, 0.0) for index in range(5))
    assert (shape.length_of(4), sum(reward != greedy for reward in rewards)) == (5, 3)


def test_a_past_runs_rewards_are_not_taken_for_advantages(tmp_path):
    folder = RunFolder(tmp_path)
    run_with(folder, "algo: {advantage: gae}", [(1, 1)] * 4, [(1, 1), *[(0, 0)] * 3], [(0, 0)])
    assert [shape.has_signal for shape in shapes_of_run(folder)] == [False, True, True]
    assert [shape.passed(True) for shape in shapes_of_run(folder, in_pairs=True)[:2]] == [0, 2]

    def work(*settings):
        model = SimpleNamespace(architecture=QWEN3_30B)
        return work_of(
            SimpleNamespace(config=config_with(*settings), folder=folder, model=model), 1
        )

    with_critic, without = work(GAE), work("algo.advantage=reinforce_pp")
    assert with_critic.passed == with_critic.responses == 9
    head = flops_of(QWEN3_30B).head * 9 * 4
    assert with_critic.flops == pytest.approx(without.flops * 7 / 4 - 3 * head)


def test_a_fit_takes_a_whitened_runs_update_for_its_passes(tmp_path):
    spans = [{"activity": "loading", "seconds": 1, "fetch_s": 0}]
    counts = {"decode_steps": 1, "tokens": 1, "context_tokens": 1, "prefill_tokens": 1}
    for tokens in (10, 20, 30):
        spans.append({"activity": "sampling", "seconds": 1} | counts)
        spans.append({"activity": "training", "seconds": tokens, "tokens": tokens, "pairs": 0})
        spans.append({"activity": "updating", "seconds": 3 * tokens})
    folder = RunFolder(tmp_path)
    run_with(folder, "algo: {advantage: gae}, learner: {data_parallel: 2}", [(0, 0)])
    folder.timeline.write_text("".join(json.dumps(span | {"end_s": 9}) + "\n" for span in spans))
    folder.metrics.write_text('{"time_s": 1}\n' * 3)
    costs = fit_costs(folder)
    assert (costs.train_token_s, costs.closing_token_s) == pytest.approx((2, 6))
    run_with(folder, "algo: {advantage: gae}, critic: {warmup_steps: 2}", [(0, 0)])
    with pytest.raises(ConfigError, match="after any warm-up of the critic"):
        fit_costs(folder)


def test_a_supervised_run_is_neither_planned_nor_benchmarked(cli, tmp_path):
    folder = RunFolder(tmp_path)
    folder.config.write_text(
        f"{{model: {{path: a}}, data: {{train: b}}, run: {{dir: {tmp_path}}}}}"
    )
    (tmp_path / "run.json").write_text('{"format": 1, "identity": {"mode": "sft"}}')
    for arguments in (["plan", folder.config, "--costs=h100"], ["bench", folder.config]):
        code, _, errors = cli(*arguments)
        assert (code, "does not cover asyncrl sft" in errors) == (2, True)
    with pytest.raises(ConfigError, match="no costs of sampling"):
        fit_costs(folder)


def test_a_served_teacher_keeps_its_gpus():
    served = config_with("algo.teacher=large", "teacher.replicas=2")
    assert {sum(split) for split in gpu_splits(served, 10)} == {8}
    with pytest.raises(ConfigError, match="and the teacher need 4 GPUs"):
        gpu_splits(served, 3)
    assert gpu_splits(config_with("algo.teacher=http://teacher.invalid"), 2) == [(1, 1)]


def test_what_is_not_counted_is_named():
    costs = Costs(1, 1, 1, 1)
    assert not_counted(config_with(DPO), costs) == not_in_flops(config_with(GAE)) == []
    config = config_with(GAE, "algo.teacher=large", "reward.fn=compare")
    found = zip(not_counted(config, costs), ("teacher", "compare", "closing_token_s"), strict=True)
    assert all(name in sentence for sentence, name in found)
    assert "ReMax" in not_in_flops(config_with(REMAX))[0]


@pytest.mark.extended
def test_the_plan_says_what_it_leaves_out_in_json_too(cli, task):
    options = [*task, "algo.teacher=large", "batch.prompts=64", "batch.samples_per_prompt=128"]
    code, text, errors = cli("plan", *options, "--costs=h100", "--lengths=p50=4,p90=9", "--json")
    assert code == 0, errors
    found = json.loads(text)
    assert (found["teacher_gpus"], "teacher's speed" in found["not_counted"][0]) == (1, True)
    assert found["recommended"]["replicas"] + found["recommended"]["data_parallel"] == 2


@pytest.mark.slow
def test_the_memory_of_a_critic_a_reference_and_a_pair():
    def memory(*settings):
        return estimate_memory(config_with(*ON_GPUS, *settings), QWEN3_30B, 1000)

    plain, gae = memory(), memory(GAE)
    assert gae.learner_state == pytest.approx(2 * plain.learner_state)
    assert gae.checkpoint_copy == pytest.approx(2 * plain.checkpoint_copy)
    sizes = [host_needs(config_with(*ON_GPUS, *x), QWEN3_30B).checkpoint for x in ([], [GAE])]
    assert sizes[1] == 2 * sizes[0]

    lora = memory("lora.rank=8").learner_state
    assert 0 < memory("lora.rank=8", DPO).learner_state - lora < WEIGHTS / 100
    other = memory("lora.rank=8", DPO, "algo.reference=base")
    assert other.learner_state - lora == pytest.approx(WEIGHTS, rel=1e-3)

    small = "learner.micro_batch_tokens=100"
    pair = memory(small, DPO, "rollout.max_new_tokens=500").learner_activations
    assert pair == memory(small, "rollout.max_new_tokens=1000").learner_activations


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        (
            ["algo={kl_reward_coef: 0.1, reference: base}", GAE, "critic.warmup_steps=5"],
            [
                "lambda 1, whitened",
                "reference base, for a KL of 0.1 in the reward",
                "first 5 steps",
            ],
        ),
        ([DPO], ["dpo loss (beta 0.1) on pairs of a preferred", "for the dpo loss"]),
        ([REMAX], ["greedy response"]),
    ],
)
def test_the_description_names_the_objective(settings, phrases):
    text = "\n".join(describe_settings(config_with(*settings)))
    assert [phrase for phrase in phrases if phrase not in text] == []
    assert "pairs advantages" not in text


EVERY_MODEL = ["algo={advantage: gae, kl_coef: 0.1, reference: absent, teacher: absent}"]
EVERY_MODEL += ["critic={path: absent, warmup_steps: 9}"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "caveat"),
    [
        (EVERY_MODEL, "for algo.reference and critic.path and the teacher"),
        (["algo={advantage: none, teacher: 'http://teacher.invalid'}"], "is not asked"),
        (["algo={teacher: 'http://teacher.invalid', teacher_coef: 0.5}"], "is not asked"),
    ],
)
def test_the_doctors_miniature_needs_none_of_the_other_models(task, tmp_path, settings, caveat):
    case = begin_examination(load_config(None, [*task, *settings]), False)
    small = preflight(make_miniature(case.config, case.source, tmp_path), "check").config
    others = {small.algo.reference, small.algo.teacher, small.critic.path}
    assert others == {str(tmp_path / "other") if settings is EVERY_MODEL else None}
    assert (small.critic.warmup_steps, caveat in about_other_models(case.config)) == (0, True)


@pytest.mark.extended
@pytest.mark.parametrize("settings", [EVERY_MODEL, [DPO]])
def test_the_doctor_passes(task, tmp_path, settings):
    result = command("doctor", *task, *settings, f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.extended
@pytest.mark.parametrize("settings", [[REMAX], [DPO], [GAE, "critic.warmup_steps=9"]])
def test_a_benchmark_runs(task, tmp_path, settings):
    options = ["--steps=2", "--warmup=1", "--lengths=p50=4,p90=9", "--peak-tflops=1", "--json"]
    done = command("bench", *task, *settings, f"run.dir={tmp_path / 'bench'}", *options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["configured"]["with_pass"] == 1
    assert (result["costs"]["closing_token_s"] > 0) == (GAE in settings)
