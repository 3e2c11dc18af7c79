# @package _global_
# Trains on what outside agents reward and commit. ROLLOUT_API_KEY and ROLLOUT_STORE keep secrets out of the config.
defaults:
  - override /reward: none

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train:
    _target_: lightning_rollout.Endpoint
    port: 8000
    host: 127.0.0.1
    retention_days: 7
    max_body_bytes: 8388608
    max_requests: 4096
trainer:
  max_steps: 1000
