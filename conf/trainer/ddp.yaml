defaults:
  - default

strategy: ddp
