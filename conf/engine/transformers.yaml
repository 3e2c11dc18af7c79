_target_: lightning_rollout.engines.make_engine
name: transformers
sleep_level: null
dtype: null
buffer_bytes: 134217728
max_batch_tokens: 65536
