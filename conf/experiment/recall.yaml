# @package _global_
# Three turns with an environment: repeat two words, then recall the first. It is learnt in minutes on a CPU.
defaults:
  - override /reward: none
  - override /workflow: environment

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: 3e-5
data:
  train:
    _target_: lightning_rollout.data.tasks.seeds
    size: 1024
  val: 0.0625
  prompt_key: null
  prompts_per_step: 4
rollout:
  workflow:
    make: lightning_rollout.data.tasks:Recall
  max_completion_length: 8
  max_context_length: 256
trainer:
  max_steps: 20
  val_check_interval: 10
