# @package _global_
# Reply with only the last of four words. It is learnt in minutes on a CPU.
defaults:
  # `similarity` would pay 0.35 for repeating the whole list, and a run that learns that first never leaves it.
  - override /reward: one_word

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 5e-5
data:
  train:
    _target_: lightning_rollout.data.tasks.last_word
    size: 1024
    # The model almost never gets four words right at first, so shorter lists give it the first rewards.
    shortest: 1
  val:
    _target_: lightning_rollout.data.tasks.last_word
    size: 64
    seed: 1
  prompts_per_step: 8
rollout:
  max_completion_length: 4
  temperature: 0.8
trainer:
  max_steps: 50
  val_check_interval: 10
