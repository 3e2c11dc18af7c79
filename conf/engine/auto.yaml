_target_: lightning_rollout.engines.make_engine
name: auto
sleep_level: null
dtype: null
buffer_bytes: 134217728
