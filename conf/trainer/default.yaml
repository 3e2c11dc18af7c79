_target_: lightning.pytorch.Trainer
accelerator: auto
devices: auto
strategy: auto
# bf16-mixed where the hardware has it. Any of Lightning's values works too.
precision: auto
max_steps: 200
max_epochs: null
max_time: null
accumulate_grad_batches: 1
gradient_clip_val: 1.0
val_check_interval: 20
check_val_every_n_epoch: null
limit_val_batches: null
# The whole validation set, which gives the score before the first update.
num_sanity_val_steps: -1
log_every_n_steps: 1
enable_checkpointing: true
enable_progress_bar: true
enable_model_summary: false
