_target_: lightning_rollout.PolicyModule
name: ???
learning_rate: 1e-6
critic_learning_rate: null
weight_decay: 0.0
# adamw_8bit trains in 8 bytes a parameter, where AdamW takes 16.
optimizer: null
lr_scheduler: constant
warmup_steps: 0
gradient_checkpointing: null
compile_layers: false
router_aux_loss_coef: 0.0
text_only: false
tokenizer: null
peft_config: null
model_init_kwargs: null
