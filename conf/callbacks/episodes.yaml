defaults:
  - default
  - _self_

episodes:
  _target_: lightning_rollout.SaveEpisodes
  dirpath: ${hydra:runtime.output_dir}/episodes
