# @package rollout
workflow:
  _target_: lightning_rollout.TextArena
  game: GuessTheNumber-v0
