"""Every strategy by name, and one short run that must end alike under all of them. The GPU checks share it."""

from contextlib import closing
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from peft import LoraConfig
from safetensors.torch import load_file
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)

from lightning_rollout import ExportModel, PolicyModule, Supervised, make_algorithm
from lightning_rollout.policy.loading import ModelSource
from tests import families, tiny
from tests.runs import fit
from tests.support.adapters import NF4, all_linear, dora_with_copies

GAP = "sampling/sampling_logp_difference/mean"


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning refuses a CPU, which DeepSpeed itself takes."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        import deepspeed

        # Only its inference uses that, and compiling it takes a minute and 3 GB.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.set_world_ranks()
        self._init_deepspeed_distributed()

    def init_deepspeed(self):
        from deepspeed import initialize

        with mock.patch("deepspeed.initialize", lambda args, **rest: initialize(**rest)):  # `args` names a GPU
            super().init_deepspeed()


class FsdpOnCpu(FSDPStrategy):
    """The Trainer refuses a CPU only for FSDPStrategy's own type.

    FSDP corrupts a state dict when it offloads to the CPU what is already there, so these do not offload.
    """

    def lightning_module_state_dict(self):
        return self.model.state_dict()

    def optimizer_state(self, optimizer):
        configs = (FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False))
        with FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT, *configs):
            return FullyShardedDataParallel.optim_state_dict(self.model, optimizer)


def make_strategy(name, device):
    on_cpu = device.type == "cpu"
    if name.startswith("zero"):
        stage, offload = int(name[4]), name.endswith("offload")
        buckets = dict.fromkeys(("allgather_bucket_size", "reduce_bucket_size"), 10_000)
        options = {"offload_optimizer": offload, "offload_parameters": offload and stage == 3, **buckets}
        strategy = (DeepSpeedOnCpu if on_cpu else DeepSpeedStrategy)(stage=stage, **options)
        strategy.config["zero_optimization"]["stage3_param_persistence_threshold"] = 100  # else none is ever split
        return strategy
    fsdp = FsdpOnCpu if on_cpu else FSDPStrategy
    return {"one": lambda: "auto", "ddp": DDPStrategy, "fsdp2": ModelParallelStrategy, "fsdp": fsdp}[name]()


class ScaleSensitive(PolicyModule):
    """With Adam's epsilon at 1, an update is about proportional to the gradient, and so shows any error in it."""

    def configure_optimizers(self):
        configured = super().configure_optimizers()
        for group in configured["optimizer"].param_groups:
            group["eps"] = 1.0
        return configured


def save_model(folder, kind="llama"):
    """In bf16, as published models are. The odd vocabulary does not split evenly between ranks."""
    if kind in families.VISION:  # whose tower the rows of text leave without a gradient
        families.make_model(kind).bfloat16().save_pretrained(folder)
        families.make_tokenizer(kind).save_pretrained(folder)
        return folder
    tiny.make_model(kind, vocab_size=tiny.VOCABULARY + 1).bfloat16().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


def rarely(completion_ids):
    """Leaves many groups with equal rewards."""
    return [float(ids[0] % 8 == 0) for ids in completion_ids]


def lora():
    return LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"])


def with_supervised_rows():
    """Ten prompts, so that DeepSpeed adds no empty step to an epoch. The ranks get two rows and one."""
    rows = [row | {"completion": " ".join(row["prompt"].split()[::-1])} for row in tiny.make_rows(5)]
    return {"train": tiny.make_rows(10), "supervised": Supervised(rows, rows_per_step=3, weight=0.3)}


def train(name, engine, source, folder, device, devices, module=None, rollout=None, data=None, **options):
    """Seven prompts in threes, two batches to an update: ranks are uneven, one is empty, and an epoch ends early.

    Leaves `step=<n>.ckpt` and the exported `model` in `folder`, and returns the largest logprob gap.
    """
    torch.manual_seed(0)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False)
    run = fit(
        engine,
        ScaleSensitive(source, **{"learning_rate": 1.0, "gradient_checkpointing": True} | (module or {})),
        {"train": tiny.make_rows(7), "val": tiny.make_rows(3), "prompts_per_step": 3, "max_tokens_per_microbatch": 30}
        | (data or {}),
        rollout,
        [saver, ExportModel(folder / "model")],
        **{
            "accelerator": device.type,
            "devices": devices,
            "strategy": make_strategy(name, device),
            "max_steps": 3,
            "accumulate_grad_batches": 2,
            "gradient_clip_val": 0.8,
            "enable_checkpointing": True,
            "default_root_dir": folder,
        }
        | options,
    )
    return max(metrics[GAP] for metrics in run.metrics if GAP in metrics)


def load(source):
    return ModelSource(str(source)).read(split=False, dtype=torch.float32)


def started(engine, source, device=tiny.CPU, **options):
    engine.start(load(source).to(device), 64, **options)
    return closing(engine)


def run_cases(engine, source, cases, devices, device=tiny.CPU, **trainer_options):
    """A case is a strategy and perhaps a variant, as in "zero3+lora".

    After the strategy, "-chunks" cuts every sequence, and "-shared" also has the ranks share each chunk.
    """
    gaps = {}
    for case in cases:
        name, _, variant = case.partition("+")
        name, _, cut = name.partition("-")
        ppo = make_algorithm("ppo", num_minibatches=2, beta=0.3, kl_target=0.01, kl_horizon=4, entropy_coef=0.05)
        rlhf = {
            "module": {"algorithm": ppo, "learning_rate": 0.3, "critic_learning_rate": 0.1},
            "rollout": {"offload": "all"},
            "accumulate_grad_batches": 1,
            "max_steps": 7,
        }
        compact = {"module": {"optimizer": "adamw_8bit"}, "rollout": {"offload": "all"}, "precision": "bf16-mixed"}
        options = {
            "8bit": compact | {"max_steps": 1},
            "8bit_twice": compact | {"max_steps": 2},
            "8bit_twice_resumed": compact | {"max_steps": 2, "ckpt_path": Path(f"{name}+8bit_twice", "step=1.ckpt")},
            "ppo": rlhf,
            "ppo_resumed": rlhf | {"ckpt_path": Path(f"{name}+ppo", "step=5.ckpt")},
            "dapo": {"module": {"algorithm": "dapo"}, "rollout": {"reward_funcs": rarely}},
            "": {},
            "reseeded": {"rollout": {"seed": 1}},
            "lora": {"module": {"peft_config": lora()}},
            "lora_plain": {"module": {"peft_config": lora(), "gradient_checkpointing": False}},
            "lora_resumed": {"module": {"peft_config": lora()}, "ckpt_path": Path(f"{name}+lora", "step=1.ckpt")},
            "dora": {"module": {"peft_config": dora_with_copies(), "algorithm": make_algorithm("grpo", beta=0.3)}},
            "qlora": {"module": {"peft_config": lora(), "model_init_kwargs": {"quantization_config": NF4}}},
            "lora_moe": {"module": {"peft_config": all_linear()}, "rollout": {"replay_routing": True}},
            "bf16": {"precision": "bf16-mixed", "max_steps": 1},
            "offload": {"rollout": {"offload": "all"}},
            "moe": {"rollout": {"replay_routing": True}, "module": {"router_aux_loss_coef": 0.1}},
            "hybrid": {"data": {"max_tokens_per_microbatch": 300}},
            "supervised": {"data": with_supervised_rows(), "rollout": {"temperature": 0.8}},
            "resumed": {"ckpt_path": Path(name, "step=1.ckpt")},
        }[variant]
        if cut:
            options["data"] = options.get("data", {}) | {"max_tokens_per_microbatch": 6 if cut == "shared" else 12}
            sharing = {"context_parallel_size": devices if cut == "shared" else 1, "offload_activations": True}
            options["rollout"] = options.get("rollout", {}) | sharing
        gaps[case] = train(name, engine, source, Path(case), device, devices, **options | trainer_options)
    return gaps


def flat_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


def error_against_one_process(folder, case):
    """Between what the two runs added to the weights."""
    variant = case.partition("+")[2]
    source = {"moe": "moe", "lora_moe": "moe", "hybrid": "hybrid"}.get(variant, "llama")
    start = flat_weights(folder / source)
    has_own_baseline = variant not in ("", "reseeded", "offload", "resumed")
    runs = (case, f"one+{variant}" if has_own_baseline else "one")
    return tiny.relative_error(*(flat_weights(folder / run / "model") - start for run in runs))
