wandb:
  _target_: lightning.pytorch.loggers.WandbLogger
  project: lightning-rollout
  name: null
  offline: false
  save_dir: ${hydra:runtime.output_dir}
