# @package _global_
# GSM8K with a LoRA adapter on a larger model, for one GPU.
defaults:
  - gsm8k
  - _self_
  - override /model: lora

model:
  name: Qwen/Qwen2.5-3B-Instruct
  learning_rate: 1e-5
  gradient_checkpointing: true
