_target_: lightning_rollout.engines.make_engine
name: vllm
sleep_level: null
dtype: null
buffer_bytes: 134217728
max_restarts: 3
health_timeout: 600.0
start_timeout: 1800.0
tensor_parallel_size: 1
# Any other vLLM engine argument passes through: +engine.gpu_memory_utilization=0.5
