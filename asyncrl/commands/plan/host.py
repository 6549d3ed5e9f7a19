"""This module holds what asyncrl's own work costs on a host, and says when it limits a run.

The rates are those of one core, as the benchmarks `streams`, `weight_rates`, `queue_rate` and
`fleet` measured them. docs/benchmarks.md names the processor.
"""

from asyncrl.commands.plan.outcome import Outcome
from asyncrl.config import Config
from asyncrl.rollout.running_task import REPORT_EVERY
from asyncrl.weights.buckets import MOST_THREADS

HTTP_EVENT_S, HTTP_TOKEN_S = 107e-6, 9e-6  # in SGLang's HTTP process, of which a replica has one
QUEUE_RESPONSE_S, QUEUE_CHUNK_S, QUEUE_TOKEN_S = 300e-6, 15e-6, 0.2e-6
ENCODING_BYTES_PER_S = 1.5e9
STAGING_BYTES_PER_S = 2.3e9
FURTHER_CORE = 0.4  # a second core added 0.2 to 0.6 of the first; more were not measured
# A load is near its limit at this fraction of a core, or of the time between two versions.
NEARLY_FULL = 0.7


def http_token_s(config: Config) -> float:
    return HTTP_TOKEN_S + HTTP_EVENT_S / min(config.rollout.chunk_tokens, REPORT_EVERY)


def delivery_s(config: Config, weight_bytes: int) -> float:
    """Return the time until a replica has staged a version. It starts while the ranks encode."""

    def speed_up(gpus: int) -> float:
        cores = gpus * config.slurm.cpus_per_gpu
        return 1 + FURTHER_CORE * (min(cores, MOST_THREADS) - 1)

    encoding_s = weight_bytes / config.learner.ranks / ENCODING_BYTES_PER_S / speed_up(1)
    staging_s = weight_bytes / STAGING_BYTES_PER_S / speed_up(config.rollout.tensor_parallel)
    return max(encoding_s, staging_s)


def host_warnings(config: Config, fetch_s: float, outcome: Outcome) -> list[str]:
    """Name each piece of the hosts' work that is near its limit at this outcome's throughput."""
    choice, chunk_tokens, warnings = outcome.choice, config.rollout.chunk_tokens, []
    tokens_per_s = outcome.tokens_per_s / (1 - outcome.tokens_wasted)
    http_load = tokens_per_s / choice.replicas * http_token_s(config)
    if config.rollout.engine == "sglang" and http_load > NEARLY_FULL:
        remedy = "Use smaller replicas, and more of them"
        if chunk_tokens < REPORT_EVERY:
            remedy = f"Raise rollout.chunk_tokens to {REPORT_EVERY}"
        warnings.append(
            f"SGLang's HTTP process needs {http_load:.0%} of a core on each replica, and can use "
            f"only one. {remedy}."
        )
    responses_per_s = config.batch.prompts * config.sampled_per_prompt / outcome.step_s
    chunks_load = tokens_per_s / chunk_tokens * QUEUE_CHUNK_S
    queue_load = responses_per_s * QUEUE_RESPONSE_S + chunks_load + tokens_per_s * QUEUE_TOKEN_S
    if queue_load > NEARLY_FULL:
        warnings.append(
            f"The queue needs {queue_load:.0%} of a core, and its loop can use only one, which "
            f"this forecast leaves out. Chunks take {chunks_load:.0%} of a core, and a higher "
            f"rollout.chunk_tokens than {chunk_tokens} lowers that part."
        )
    between_s = outcome.step_s * (choice.publish_every or config.staleness.publish_every)
    if fetch_s > NEARLY_FULL * between_s:
        warnings.append(
            f"A version takes {fetch_s:,.1f} s to reach the replicas, and a new one comes every "
            f"{between_s:,.1f} s. Raise staleness.publish_every, or give the hosts more cores."
        )
    return warnings
