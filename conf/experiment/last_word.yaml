# @package _global_
# Reply with only the last of four words. It is learnt in minutes on a CPU.
defaults:
  # `similarity` would pay 0.35 for repeating the whole list, and a run that learns that first never leaves it.
  - override /reward: one_word

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  learning_rate: ${if_set:${model.peft_config},3e-4,3e-5}
data:
  train:
    _target_: lightning_rollout.data.tasks.last_word
    size: 1024
    # One in 12 of the first samples then begins with the right word. With the default wording, one in 400 does.
    wording: "Pick the last word: {}, {}, {}, {}"
  val: 0.0625
  prompts_per_step: 8
rollout:
  # On a base of 4 bits, only one in 500 of this small model's first samples begins with the right word.
  num_generations: ${if_set:${oc.select:model.model_init_kwargs.quantization_config},32,8}
  max_completion_length: 4
trainer:
  max_steps: 30
  val_check_interval: 10
