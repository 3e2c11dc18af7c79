# @package rollout
reward_funcs:
  _target_: lightning_rollout.Judge
  url: ???
  model: null
  rubric: A good response is correct, complete and clear.
  # The name of the environment variable that holds the key.
  api_key_env: null
