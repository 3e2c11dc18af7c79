_target_: lightning_rollout.GRPO
scale_rewards: group
importance_sampling_clip_max: 3.0
