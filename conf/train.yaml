defaults:
  - _self_
  - model: default
  - data: default
  - rollout: default
  - engine: auto
  - algorithm: grpo
  - reward: exact_match
  - workflow: single_turn
  - trainer: default
  - logger: csv
  - callbacks: default
  # The command takes last_word, unless it is given a model or data.
  - experiment: null
  # Hydra's handlers would print each of Lightning's lines a second time.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
ckpt_path: null
paths:
  output_dir: outputs/${run_name:}

hydra:
  # The command writes .hydra itself, once it has claimed the folder.
  output_subdir: null
  run:
    dir: ${paths.output_dir}
  sweep:
    dir: ${paths.output_dir}
  help:
    app_name: lightning-rollout
    header: "lightning-rollout [group=option ...] [key=value ...]: RL post-training of a language model\n\
      lightning-rollout check [...]: validates the same run in seconds, without starting an engine\n"
