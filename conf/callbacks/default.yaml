model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${hydra:runtime.output_dir}/checkpoints
  every_n_train_steps: 10
  save_last: link
  # Or a resumed run would leave last.ckpt behind, and write last-v1.ckpt.
  enable_version_counter: false
