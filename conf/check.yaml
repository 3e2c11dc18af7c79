# `lightning-rollout check` takes the same settings, and writes nothing.
defaults:
  - train
  - _self_

hydra:
  run:
    dir: .
