# @package _global_
# DAPO on its own competition maths (Yu et al. 2025), in Open R1's copy without repeats. It needs GPUs.
defaults:
  - override /algorithm: dapo
  - override /reward: math

model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  learning_rate: 1e-6
  warmup_steps: 20
  gradient_checkpointing: true
data:
  train: open-r1/DAPO-Math-17k-Processed
  dataset_config: en
  val: 0.01
  answer_key: solution
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  prompts_per_step: 64
rollout:
  num_generations: 16
  max_completion_length: 4096
trainer:
  max_steps: 500
