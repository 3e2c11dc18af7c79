defaults:
  - default
  - _self_

export:
  _target_: lightning_rollout.ExportModel
  dirpath: ${hydra:runtime.output_dir}/exports
  every_n_train_steps: 50
