# @package _global_
# PPO against a reward model: go on with a review so that a sentiment classifier finds it positive.
defaults:
  - override /algorithm: ppo
  - override /reward: model

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 2e-5
algorithm:
  beta: 0.05
  kl_target: 4.0
  kl_horizon: 64
data:
  train:
    _target_: lightning_rollout.data.tasks.review_openings
  val: 0.2
  chat: false
  prompts_per_step: 16
rollout:
  reward_funcs:
    name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  num_generations: 2
  max_completion_length: 12
  val_num_generations: 2
  val_temperature: 1.0
trainer:
  max_steps: 40
  val_check_interval: 10
