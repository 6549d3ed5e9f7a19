"""These tables describe verl's keys that asyncrl has no setting for. A `*` matches any text."""

from typing import Any

from asyncrl.commands.verl.overrides import ACTOR, MODEL, ROLLOUT

CORRECTION = "algorithm.rollout_correction"
TRANSFORMER = f"{ACTOR}.megatron.override_transformer_config"


def _under(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


# With these values, a key asks for what asyncrl does anyway. Most are verl's defaults.
NO_LOSS: dict[str, tuple[Any, ...]] = {
    "algorithm.dpo_label_smoothing": (0,),
    "algorithm.gamma": (1,),
    "algorithm.lam": (1,),
    "algorithm.use_pf_ppo": (False,),
    "async_training.compute_prox_log_prob": (False,),
    "critic.ppo_epochs": (1,),
    "critic.optim.optimizer": ("AdamW", "adamw", "adam"),
    "critic.model.target_modules": ("all-linear",),
    "critic.model.override_config.*drop*": (0,),
    "data.reward_fn_key": ("data_source",),
    "data.train_max_samples": (-1, None),
    "distillation.enabled": (False,),
    "*reward_manager.source": ("register",),
    "reward_model.reward_loop_source": ("register",),
    "*reward_manager.module.name": ("custom_reward_manager",),
    "skip.*.enable": (False,),
    "trainer.critic_warmup": (0, 1),
    "trainer.resume_mode": ("auto", "disable"),
    "trainer.val_before_train": (True,),
    "trainer.val_only": (False,),
    "trainer.device": ("cuda",),
    f"{CORRECTION}.loss_type": ("ppo_clip",),
    f"{CORRECTION}.rollout_is_batch_normalize": (False,),
    f"{ACTOR}.ppo_epochs": (1,),
    f"{ACTOR}.use_rollout_log_probs": (True,),
    f"{ACTOR}.*.forward_only": (False,),
    f"{ACTOR}.optim.lr_warmup_init": (0,),
    f"{ACTOR}.optim.lr_start": (0,),
    f"{ACTOR}.optim.lr_min": (0,),
    f"{ACTOR}.optim.lr_decay_ratio": (1,),
    f"{ACTOR}.optim.num_cycles": (0.5,),
    f"{ACTOR}.optim.optimizer": ("AdamW", "adamw", "adam"),
    f"{ACTOR}.optim.optimizer_impl": ("torch.optim",),
    f"{ACTOR}.optim.weight_decay_incr_style": ("constant",),
    f"{ACTOR}.optim.lr_wsd_decay_style": ("exponential",),
    f"{TRANSFORMER}.*_dropout": (0,),
    f"{TRANSFORMER}.moe_aux_loss_coeff": (0,),
    f"{TRANSFORMER}.moe_z_loss_coeff": (0,),
    f"{TRANSFORMER}.moe_router_bias_update_rate": (0,),
    f"{TRANSFORMER}.moe_router_load_balancing_type": ("none",),
    f"{MODEL}.use_remove_padding": (True,),
    f"{ROLLOUT}.calculate_log_probs": (True,),
    f"{MODEL}.lora.type": ("lora",),
    f"{MODEL}.lora.dropout": (0,),
    f"{MODEL}.lora.exclude_modules": ([],),
    f"{MODEL}.lora.lora_A_init_method": ("xavier", "kaiming"),
    f"{MODEL}.lora.lora_B_init_method": ("zero",),
    f"{MODEL}.lora.freeze_*": (True,),
    f"{ROLLOUT}.do_sample": (True,),
    f"{ROLLOUT}.ignore_eos": (False,),
    f"{ROLLOUT}.logprobs_mode": ("processed_logprobs",),
    f"{ROLLOUT}.over_sample_rate": (0,),
    f"{ROLLOUT}.repetition_penalty": (1,),
    f"{ROLLOUT}.skip_rollout": (False,),
    f"{ROLLOUT}.top_k": (-1, 0),
    f"{ROLLOUT}.top_p": (1,),
    f"{ROLLOUT}.val_kwargs.top_k": (-1, 0),
    "rollout.n": (4,),
}

# verl's default for these is null, which turns them off.
OFF_WHEN_NULL = [
    "*sandbox_fusion.url",
    "*.router_replay.re*_file",
    "*.qat",
    "distillation.distillation_loss.loss_max_clamp",
    "reward_model.reward_loop_*",
    "*reward_manager.module.path",
    "reward_model.max_length",
    f"{ACTOR}.veomni.load_checkpoint_path",
    *_under("data", "custom_cls.* sampler.* datagen.*"),
    *_under("trainer", "resume_from_path checkpoint_callback_class v1.sampler.custom_sampler.*"),
    *_under(ACTOR, "optim.lr_wsd_decay_steps optim.override_optimizer_config"),
    *_under(CORRECTION, "rollout_token_veto_threshold"),
    *_under(MODEL, "external_lib exclude_modules lora.adapter_path"),
    *_under(ROLLOUT, "max_model_len quantization* mtp agent.custom_async_server.*"),
]

# While its switch is off, verl uses none of a feature's keys.
SWITCHES = {
    "algorithm.use_pf_ppo": "algorithm.pf_ppo.*",
    "distillation.enabled": "distillation.*",
    "distillation.self_distillation": "distillation.privileged_*",
    f"{MODEL}.mtp.enable": f"{MODEL}.mtp.*",
    **{
        f"{section}.qat.enable": f"{section}.qat.*"
        for section in (ACTOR, f"{ACTOR}.fsdp_config", f"{ACTOR}.megatron")
    },
}

# These are carried over, and a run is the same without them if their values are unknown.
LABELS = _under("trainer", "project_name default_local_dir logger")

# These change speed, memory, rounding, logs or evaluations, and never what is learnt.
HARMLESS = [
    "*profiler.*",
    "*.profile.*",
    "*_nsight_options.*",
    "*._target_",
    "*.trust_remote_code",
    "*.use_shm",
    "*nccl_timeout",
    "*sandbox_fusion.m*",
    "hydra.*",
    "ray_kwargs.*",
    "ray_init.*",
    "transfer_queue.*",
    "skip.*.dump_dir",
    "skip.*.steps",
    "skip.*.action",
    "actor_rollout_ref.hybrid_engine",
    "algorithm.filter_groups.max_*",
    "reward.num_workers",
    "*overlong_buffer*.log",
    *_under(
        "async_training",
        "use_trainer_do_validate concurrent_samples_per_replica checkpoint_engine.* "
        "use_dynamic_resource_scheduling dynamic_schedule_*",
    ),
    *_under(
        "critic",
        "strategy rollout_n ppo_micro_batch_size* ppo_infer_* forward_* use_dynamic_bsz shuffle "
        "ppo_max_token_len_per_gpu data_loader_seed checkpoint.* ulysses_* load_weight fsdp.* "
        "fsdp_config.* megatron.* veomni.* model.fsdp_config.* model.use_* model.enable_* "
        "model.tiled_mlp.* model.*attn_implementation optim.total_training_steps "
        "optim.override_optimizer_config.*offload* optim.override_optimizer_config.overlap_*",
    ),
    *_under(
        "distillation",
        "teacher_model*.num_replicas teacher_model*.inference.* teacher_model.enable_resource_pool",
    ),
    *_under(
        "data",
        "gen_batch_size val_batch_size val_max_samples validation_shuffle return_* "
        "dataloader_num_workers filter_overlong_prompts_workers image_patch_size "
        "num_workers pad_mode balance_dp_token ignore_input_ids_mismatch",
    ),
    *_under("reward.reward_model", "enable_resource_pool n_gpus_per_node nnodes rollout.*"),
    *_under(
        "reward_model",
        "num_workers enable_resource_pool n_gpus_per_node nnodes rollout.* use_reward_loop "
        "micro_batch_size* use_dynamic_bsz forward_max_token_len_per_gpu strategy megatron.* "
        "model.fsdp_config.* model.use_remove_padding launch_reward_fn_async load_weight ulysses_*",
    ),
    *_under(
        "trainer",
        "balance_batch project_name experiment_name logger log_val_generations rollout_data_dir "
        "validation_data_dir esi_redundant_time val_before_train default_hdfs_dir "
        "default_local_dir del_local_ckpt_after_load max_critic_ckpt_to_keep ray_wait_* device "
        "use_v1 use_legacy_worker_impl profile_* npu_profile.* v1.separate_async.hybrid_rollout.* "
        "v1.sampler.sync_refill_failed_groups log_freq",
    ),
    *_under(
        "actor_rollout_ref.ref",
        "log_prob_* fsdp_config.* megatron.* veomni.* torchtitan.* mindspeed.* strategy rollout_n "
        "ulysses_* use_torch_compile entropy_* load_weight router_replay.* pad_to_length",
    ),
    *_under(
        MODEL,
        "use_remove_padding use_liger use_fused_kernels fused_kernel_options.* tiled_mlp.* "
        "enable_activation_offload lora.merge lora.dtype lora.a2a_experimental "
        "lora.dropout_position",
    ),
    *_under(
        ACTOR,
        "ppo_micro_batch_size* rollout_n shuffle data_loader_seed checkpoint.* calculate_* "
        "use_prefix_grouper use_torch_compile use_fused_kernels use_remove_padding pad_to_length "
        "entropy_from_logits_* entropy_checkpointing ulysses_sequence_parallel_size load_weight",
    ),
    *_under(
        f"{ACTOR}.optim",
        "total_training_steps zero_indexed_step use_checkpoint_opt_param_scheduler muon_* "
        "*use_precision_aware_optimizer *main_grads_dtype *exp_avg*_dtype use_layer_wise_* "
        "override_optimizer_config.*offload* override_optimizer_config.overlap_*",
    ),
    *_under(
        f"{ACTOR}.fsdp_config",
        "wrap_policy.* *offload* reshard_after_forward fsdp_size forward_prefetch model_dtype "
        "use_orig_params seed full_determinism entropy_* use_torch_compile use_no_sync_* "
        "pad_to_length* strategy turbo_config.* mixed_precision.*",
    ),
    *_under(
        f"{ACTOR}.veomni",
        "*offload* *_size *_implementation enable_full_shard mixed_precision seed full_determinism "
        "init_device ckpt_manager forward_prefetch strategy use_torch_compile entropy_* "
        "enable_reentrant force_use_huggingface basic_modules pad_*",
    ),
    *_under(
        f"{ACTOR}.megatron",
        "*_offload expert_tensor_parallel_size virtual_pipeline_model_parallel_size "
        "use_dist_checkpointing dist_checkpointing_* dist_ckpt_* distrib_optim_* seed "
        "dynamic_context_parallel max_seqlen_per_dp_cp_rank entropy_from_logits_* *_mbridge "
        "override_ddp_config.* use_remove_padding pad_* use_megatron_fsdp",
    ),
    *_under(
        TRANSFORMER,
        "recompute_* *_fusion attention_backend use_flash_attn deallocate_pipeline_outputs "
        "persist_layer_norm moe_grouped_gemm moe_token_dispatcher_type moe_enable_deepep "
        "moe_router_dtype moe_shared_expert_overlap moe_flex_dispatcher_backend use_fused_* "
        "account_for_*_in_pipeline_split pipeline_model_parallel_layout batch_p2p_* "
        "overlap_p2p_comm tp_comm_overlap context_parallel_* sequence_parallel deterministic_mode",
    ),
    *_under(
        ROLLOUT,
        "mode seed full_determinism enforce_eager cudagraph_capture_sizes free_cache_engine "
        "*_parallel_size max_num_batched_tokens enable_chunked_prefill enable_prefix_caching "
        "scheduling_policy load_format layered_summon log_prob_* disable_log_stats "
        "multi_stage_wake_up calculate_log_probs agent.num_workers checkpoint_engine.* trace.* "
        "update_weights_bucket_megabytes skip_tokenizer_init prometheus.* disaggregation.* "
        "moe_load_balance_metrics_interval router_config_path val_kwargs.top_k nnodes "
        "n_gpus_per_node standalone_gpu_memory_utilization skip_dump_dir layer_name_map.*",
    ),
    *_under(
        f"{ROLLOUT}.engine_kwargs.*",
        "compilation_config.* cudagraph_* *attention_backend swap_space disable_cascade_attn "
        "*mm_pr*cache* async_scheduling batch_wait_* moe_config.backend *moe_backend",
    ),
]

# These name what a key that is left would have turned on. The first pattern that fits counts.
FEATURES = {
    "algorithm.adv_estimator": "this advantage estimator",
    "algorithm.kl_penalty": "KL estimators other than k1 (kl) in the reward",
    "algorithm.kl_ctrl.*": "an adaptive coefficient for the KL in the reward",
    "algorithm.dpo_*": "this preference loss",
    "algorithm.*pf_ppo*": "PF-PPO's resampling",
    "distillation.*.loss_max_clamp": "a clamp on the log-ratio to the teacher",
    "distillation.*": "this option of distillation",
    "critic.ppo_epochs": "several passes over a batch",
    "critic.*": "this option of the critic",
    "trainer.critic_warmup": "a warm-up without a critic",
    "*policy_loss.*": "this policy loss",
    f"{ACTOR}.tau_*": "this policy loss",
    f"{ACTOR}.kl_loss_type": "KL estimators other than k3 (low_var_kl)",
    f"{ACTOR}.loss_agg_mode": "this aggregation of the loss",
    f"{ACTOR}.ppo_epochs": "several passes over a batch",
    f"{ACTOR}.optim.optimizer*": "optimizers other than AdamW",
    f"{ACTOR}.optim.lr_*": "this learning rate schedule",
    f"{CORRECTION}.rollout_rs*": "this form of rejection sampling",
    f"{CORRECTION}.*": "this form of importance weights",
    f"{MODEL}.*_modules": "LoRA on a choice of modules",
    f"{MODEL}.lora.*": "this option of LoRA",
    f"{MODEL}.mtp.*": "multi-token prediction",
    f"{ROLLOUT}.top_[pk]": "top-p or top-k sampling in training",
    f"{ROLLOUT}.max_model_len": "one limit on prompt and response together",
    "*.quantization*": "quantised sampling",
    "*.qat.*": "quantisation-aware training",
    "*.fp8*": "training in FP8",
    "actor_rollout_ref.ref.model.*": "this option of the reference model",
    "*reward_manager*": "this reward manager",
    "*sandbox_fusion.*": "verl's sandbox for code rewards",
    "*reward_model.*": "verl's reward model in this form (see the judge and model rewards)",
    "data.custom_cls.*": "dataset classes (convert the data beforehand)",
    "data.sampler.*": "verl's sampler classes (rewrite yours for data.sampler)",
    "trainer.v1.sampler.custom_sampler.*": "verl's sampler classes (see data.sampler)",
    "data.train_max_samples": "a limit on the training rows",
    "trainer.resume_*": "resuming from verl's checkpoints (export one, and set model.path)",
    "trainer.val_only": "evaluation alone as a setting (use asyncrl eval)",
}
