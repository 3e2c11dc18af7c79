defaults:
  - default

# FSDP2. trainer=default trainer.strategy=fsdp is the first FSDP.
strategy:
  _target_: lightning.pytorch.strategies.ModelParallelStrategy
