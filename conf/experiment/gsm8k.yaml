# @package _global_
# Grade-school maths (Cobbe et al. 2021), rewarded for the right final answer.
defaults:
  - override /reward: math

model:
  name: Qwen/Qwen2.5-0.5B-Instruct
  learning_rate: 1e-6
data:
  train: openai/gsm8k
  dataset_config: main
  # Held out from the training split. data.val=openai/gsm8k validates on the test split.
  val: 0.03
  prompt_key: question
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  prompts_per_step: 64
rollout:
  max_completion_length: 512
trainer:
  max_steps: 200
