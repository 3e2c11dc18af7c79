_target_: lightning_rollout.engines.make_engine
name: auto
sleep_level: 2
dtype: null
buffer_bytes: 134217728
