# @package rollout
reward_funcs:
  _target_: lightning_rollout.RewardModel
  name: ???
  label: null
  with_prompt: true
