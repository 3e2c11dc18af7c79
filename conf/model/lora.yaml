defaults:
  - default

learning_rate: 1e-5
peft_config:
  _target_: peft.LoraConfig
  task_type: CAUSAL_LM
  r: 16
  lora_alpha: 32
  target_modules: all-linear
