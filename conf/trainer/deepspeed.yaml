defaults:
  - default

strategy:
  _target_: lightning.pytorch.strategies.DeepSpeedStrategy
  stage: 3
  offload_optimizer: false
  offload_parameters: false
