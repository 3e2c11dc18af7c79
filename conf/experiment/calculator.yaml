# @package _global_
# Multiply numbers of four digits by calling a tool.
defaults:
  - override /reward: math
  - override /workflow: tools

model:
  name: Qwen/Qwen2.5-0.5B-Instruct
  learning_rate: 2e-6
data:
  train:
    _target_: lightning_rollout.data.tasks.products
    size: 4096
  val: 0.03
  prompts_per_step: 16
rollout:
  tools: ["lightning_rollout.data.tasks:multiply"]
  max_turns: 3
  max_completion_length: 96
  max_context_length: 1024
trainer:
  max_steps: 100
