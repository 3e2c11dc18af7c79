_target_: lightning_rollout.engines.make_engine
name: auto
sleep_level: null
dtype: null
buffer_bytes: 134217728
max_restarts: 3
health_timeout: 600.0
start_timeout: 1800.0
