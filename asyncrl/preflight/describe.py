"""What a plan would run, for people and as JSON."""

from typing import Any

from asyncrl.preflight import Plan


def describe(plan: Plan) -> list[str]:
    config, model = plan.config, plan.model.architecture
    batch, rollout, learner = config.batch, config.rollout, config.learner
    staleness = config.staleness
    responses = batch.prompts * batch.samples_per_prompt
    evaluation = "none"
    if plan.eval:
        evaluation = (
            f"{plan.eval.table.num_rows:,} prompts from {config.data.eval}, "
            f"first, last and every {config.eval.every_steps} steps"
        )
    resume = "" if plan.resume_step is None else f" (resumes after step {plan.resume_step})"
    topics = {
        "model": f"{config.model.path} ({model.family}, {model.layers} layers)",
        "data": f"{plan.train.table.num_rows:,} prompts from {config.data.train}, "
        f"{plan.train.skipped:,} skipped as too long; reward: {config.reward.fn}",
        "eval": evaluation,
        "steps": f"{config.run.steps:,} of {batch.prompts} prompts x {batch.samples_per_prompt} "
        f"= {responses} responses, up to {responses * rollout.max_new_tokens:,} tokens each step",
        "rollout": f"{rollout.replicas} x {rollout.engine}, {rollout.dtype} on {config.run.device}",
        "learner": f"TP{learner.tensor_parallel} x PP{learner.pipeline_parallel} x "
        f"DP{learner.data_parallel}, {learner.dtype} on {config.run.device}",
        "lag": f"at most {staleness.max_lag}, with publish_every={staleness.publish_every}",
        "folder": f"{plan.folder.root}{resume}",
    }
    lines = [f"{topic:<8} {text}" for topic, text in topics.items()]
    return lines + [f"warning  {warning}" for warning in plan.warnings]


def describe_as_json(plan: Plan) -> dict[str, Any]:
    return {
        "rows": plan.train.table.num_rows,
        "skipped": plan.train.skipped,
        "first": plan.train.first,
        "eval_rows": plan.eval.table.num_rows if plan.eval else 0,
        "longest_prompt": plan.model.longest_prompt,
        "resume_step": plan.resume_step,
        "warnings": plan.warnings,
        "config": plan.config.model_dump(mode="json"),
    }
