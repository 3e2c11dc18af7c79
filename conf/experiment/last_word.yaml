# @package _global_
# Reply with only the last of four words. It is learnt in minutes on a CPU.
defaults:
  - override /reward: similarity

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 3e-5
data:
  train:
    _target_: lightning_rollout.data.tasks.last_word
    size: 1024
  val: 0.0625
  prompts_per_step: 4
rollout:
  max_completion_length: 10
trainer:
  max_steps: 30
  val_check_interval: 10
