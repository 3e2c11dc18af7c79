# @package rollout
workflow:
  _target_: lightning_rollout.TextEnvironment
  # Such as game.py:Game
  make: ???
