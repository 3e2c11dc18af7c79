# @package rollout
workflow:
  _target_: lightning_rollout.Agent
  # Such as agent.py:solve
  run: ???
