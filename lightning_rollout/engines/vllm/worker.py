"""The worker extension through which weights enter vLLM. It runs in vLLM's worker process."""

import pickle
from collections.abc import Iterator
from typing import Any

import torch

from lightning_rollout.engines.vllm import adapter
from lightning_rollout.engines.vllm.load_plan import Contents, PlannedLoad
from lightning_rollout.engines.vllm.marks import Marks
from lightning_rollout.engines.vllm.names import VLLMNames
from lightning_rollout.errors import EngineError
from lightning_rollout.patches.vllm import load_sinks_in_place, repack_for_cpu_kernels, replacing_load_weights
from lightning_rollout.weights.broadcast import Channel
from lightning_rollout.weights.staging import WeightReceiver


def _without_adapter_wrappers(names: set[str]) -> set[str]:
    return {name.replace(".base_layer.", ".") for name in names}


class StagingWorkerExtension:
    """vLLM mixes this into its worker class."""

    device: torch.device
    rank: int
    get_model: Any
    model_config: Any
    model_runner: Any
    reload_weights: Any
    _rollout_names: VLLMNames
    _rollout_syncs = 0
    _rollout_plan: PlannedLoad | None = None
    _rollout_written: set[str] | None = None

    def rollout_listen(self, names: bytes) -> str:
        self._rollout_names = pickle.loads(names)
        self._rollout_receiver: Any = WeightReceiver(self.device)
        return str(self._rollout_receiver.address)

    def rollout_accept(self) -> None:
        self._rollout_receiver.accept()

    def rollout_join(self, names: bytes, host: str, port: int, first_rank: int, size: int, seconds: float) -> None:
        self._rollout_names = pickle.loads(names)
        self._rollout_receiver = Channel.join(host, port, first_rank + self.rank, size, seconds, self.device)

    def rollout_load_weights(self) -> None:
        with self._rollout_receiver.hanging_up_on_error():
            model = self.get_model()
            if self._rollout_syncs:
                self._rollout_reload(model)
                self._rollout_check_written(model)
            else:
                self._rollout_first_load(model)
            if self.device.type == "cpu":
                repack_for_cpu_kernels(model)

    def rollout_can_serve(self, layers: list[str]) -> bool:
        return adapter.can_serve(self.model_runner.lora_manager, layers)

    def rollout_load_adapter(self) -> None:
        with self._rollout_receiver.hanging_up_on_error():
            adapter.install(self.model_runner.lora_manager, dict(self._rollout_receive()))

    def _rollout_first_load(self, model: Any) -> None:
        load_sinks_in_place()
        marks = Marks(model, is_quantised=self.model_config.quantization is not None)
        with marks.loading():
            self._rollout_reload(model)
        # vLLM derives some from the others, such as latent attention's.
        reported = _without_adapter_wrappers(self._rollout_written or set())
        self._rollout_derived = _without_adapter_wrappers(marks.overwritten) - reported
        self._rollout_check_written(model)
        marks.check()

    def _rollout_check_written(self, model: Any) -> None:
        """A quantised model has scales that vLLM computes itself, and a load plan has its own check."""
        if self._rollout_written is None or self._rollout_plan or self.model_config.quantization is not None:
            return
        names = _without_adapter_wrappers({name for name, _ in model.named_parameters()})
        unwritten = sorted(names - _without_adapter_wrappers(self._rollout_written) - self._rollout_derived)
        if unwritten:
            raise EngineError(f"The trainer's model has no weights for vLLM's {unwritten}.")

    def _rollout_receive(self) -> Iterator[tuple[str, torch.Tensor]]:
        """vLLM may hold on to a layer's tensors until it has all of them, so they cannot be views of a buffer."""
        return self._rollout_receiver.receive(
            lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device=self.device)
        )

    def _rollout_reload(self, model: Any) -> None:
        """Notes the names that were written, which `reload_weights` itself would only warn about."""
        load_weights = model.load_weights

        def convert_and_load(weights: Iterator[tuple[str, torch.Tensor]]) -> set[str] | None:
            with replacing_load_weights(model, load_weights):
                return load_weights(self._rollout_names.convert(weights))

        def load(weights: Iterator[tuple[str, torch.Tensor]]) -> set[str] | None:
            # The plan traces the conversion with the loader, so that it needs neither.
            with replacing_load_weights(model, convert_and_load):
                if self._rollout_syncs == 1:
                    self._rollout_plan = PlannedLoad.of(model, self._rollout_contents, self.device)
                if self._rollout_plan:
                    self._rollout_plan.load(model, self._rollout_receiver.receive)
                else:
                    self._rollout_written = convert_and_load(weights)
            return self._rollout_written

        weights = self._rollout_noting_contents(self._rollout_receive())
        with replacing_load_weights(model, load):
            self.reload_weights(weights_iterator=weights)
        unread = None if self._rollout_plan else next(weights, None)
        if unread is not None:
            raise EngineError(f"vLLM stopped reading weights before {unread[0]!r}.")
        self._rollout_syncs += 1

    def _rollout_noting_contents(
        self, weights: Iterator[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        self._rollout_contents: Contents = {}
        for name, weight in weights:
            self._rollout_contents[name] = (weight.dtype, tuple(weight.shape))
            yield name, weight
