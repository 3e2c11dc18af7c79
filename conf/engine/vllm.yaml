_target_: lightning_rollout.engines.make_engine
name: vllm
sleep_level: 2
dtype: null
buffer_bytes: 134217728
# Any other vLLM engine argument passes through: +engine.gpu_memory_utilization=0.5
