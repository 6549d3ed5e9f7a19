"""These helpers write launch scripts in verl's style, import them, and read what comes out."""

import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from asyncrl import load_config
from asyncrl.config import Config

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"

PLAIN_GRPO = r"""#!/usr/bin/env bash
set -euo pipefail
BOX=${BOX:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
TAG=sums_$(date +%F_%H)
case "$BOX" in
    gpu) cards=8 ;;
    npu) cards=16 ;;
esac
TASK=(
    data.train_files="$(pwd)/train.parquet" data.val_files=test.parquet
    data.train_batch_size=16 data.max_prompt_length=256 data.max_response_length=1000
    data.filter_overlong_prompts=True data.truncation='error'
)
python3 -m verl.trainer.main_ppo "${TASK[@]}" \
    algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False algorithm.kl_ctrl.kl_coef=0.01 \
    actor_rollout_ref.model.path=acme/small-model \
    actor_rollout_ref.model.use_remove_padding=True \
    actor_rollout_ref.actor.ppo_mini_batch_size=4 \
    actor_rollout_ref.actor.kl_loss_type=mse \
    actor_rollout_ref.actor.fsdp_config.param_offload=True \
    actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=2 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=6 \
    actor_rollout_ref.rollout.top_p=1.0 \
    trainer.critic_warmup=0 trainer.experiment_name=$TAG trainer.n_gpus_per_node=$cards \
    trainer.test_freq=5 trainer.total_epochs=3 \
    "$@"
"""


@dataclass
class Imported:
    text: str
    errors: str  # what the command wrote to standard error
    mark: str  # the mark's entries, a line each
    config: Config  # as it loads without the mark


def without_mark(text):
    """Delete the mark's lines, as a user would."""
    return re.sub(r"(?m)^unconverted:\n([- ].*\n)+", "", text)


def import_verl(cli, *overrides, script=PLAIN_GRPO):
    """Import a script in the working directory, with these overrides written into its command."""
    Path("run.sh").write_text(script.replace('"$@"', " ".join([*overrides, '"$@"'])))
    code, text, errors = cli("import", "verl", "run.sh")
    assert code == 0, errors
    Path("unmarked.yaml").write_text(without_mark(text))
    mark = "\n".join(yaml.safe_load(text).get("unconverted", []))
    return Imported(text, errors, mark, load_config("unmarked.yaml"))


def write_training_rows(*sources, **columns):
    """Write 40 rows to train.parquet in the working directory, from these sources in turn."""
    rows = [{"prompt": "1+1", "data_source": sources[i % len(sources)]} for i in range(40)]
    pq.write_table(pa.Table.from_pylist([row | columns for row in rows]), "train.parquet")
