# @package _global_
# Name the colour in a picture, in exactly one word.
defaults:
  - override /reward: similarity

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  learning_rate: 1e-5
  # One tile for each image, where the model's own settings make 17.
  tokenizer:
    _target_: transformers.AutoProcessor.from_pretrained
    pretrained_model_name_or_path: ${model.name}
    do_image_splitting: false
    size:
      longest_edge: 512
data:
  train:
    _target_: lightning_rollout.data.tasks.colours
    size: 256
  val: 0.0625
  prompts_per_step: 4
rollout:
  max_completion_length: 6
trainer:
  max_steps: 20
  val_check_interval: 10
