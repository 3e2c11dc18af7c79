_target_: lightning_rollout.RayEngine
replicas: 1
address: null
backend: auto
nodes_per_engine: 1
min_serving: 0
max_restarts: 3
health_timeout: 120.0
start_timeout: 1800.0
dtype: null
# The engine's own arguments pass through: +engine.tensor_parallel_size=2
