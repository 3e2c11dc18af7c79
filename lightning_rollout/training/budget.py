"""Chooses a pass's tokens, checkpointing and offload for the memory that there is, or says that nothing fits."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_rollout.errors import InputError
from lightning_rollout.policy.activations import TokenBytes
from lightning_rollout.policy.layers import is_checkpointed
from lightning_rollout.records import Chunking
from lightning_rollout.training.memory_plan import Plan, logit_bytes, pass_plan
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.memory import gibibytes

_CPU_TOKENS = 4096
_CPU_CHUNK = 1024  # more would only spill out of its caches
_MOST_TOKENS = 32768  # by then even a small model's kernels take longer than their launches
_MOST_WITH_IMAGES = 4096  # the image encoder's activations are not measured
_FEWEST_WITHOUT_CHECKPOINTING = 2048  # with fewer, a GPU waits for longer than recomputing takes
_GPU_CHUNKS = (8192, 4096, 2048, 1024, 512)
_TOKEN_STEP = 512
_GROWTH = 8  # a tree is cut at so many times its longest sequence, so a cut repeats at most that share of it
# For fragmentation, the rollout's own tensors and the libraries' workspaces.
_SHARE_OF_ROOM = 0.9
_MARGIN = 1 << 30


@dataclass(frozen=True)
class Demand:
    """A run's lengths in tokens, and its settings. None leaves a setting to the plan."""

    longest: int  # that a sequence may have
    certain: int  # that a sequence must be able to have: an episode may never come near its context's limit
    group: int  # of a prompt with all its completions
    max_tokens: int | None
    offload_activations: bool | None
    context_parallel_size: int


@dataclass(frozen=True)
class Room:
    """Bytes for a pass, on each rank."""

    device: float
    host: float


@dataclass(frozen=True)
class Budget:
    tokens: int  # that each rank's layers take at once
    checkpointing: bool
    chunking: Chunking | None = None  # for a micro-batch with more, if the models can run in chunks
    most_tokens: int = 0  # in such a one

    def describe(self) -> str:
        checkpointing = "with" if self.checkpointing else "without"
        line = (
            f"A pass takes up to {self.tokens} tokens at once (`max_tokens_per_microbatch`), "
            f"{checkpointing} `gradient_checkpointing`."
        )
        if self.chunking is None:
            return line
        place = "in host memory" if self.chunking.offload else "on the GPU"
        return (
            f"{line} Trees of up to {self.most_tokens} tokens run in chunks of {self.chunking.tokens}, "
            f"with their activations {place} (`offload_activations`)."
        )


class Planner:
    def __init__(self, trainer: Trainer, policy: Policy, demand: Demand, token: TokenBytes) -> None:
        self._trainer = trainer
        self._policy = policy
        self._demand = demand
        self._token = token
        self._is_checkpointed = all(is_checkpointed(model) for model in policy.models)
        self._passes = 1 if policy.loss_is_known else 2  # another loss may hold a second pass

    def for_a_cpu(self) -> Budget:
        """Its memory is shared with other processes, so nothing is fitted to it."""
        tokens = self._demand.max_tokens or _CPU_TOKENS
        if not self._policy.runs_in_chunks:
            return Budget(tokens, self._is_checkpointed)
        chunking = Chunking(min(tokens, _CPU_CHUNK), ranks=self._demand.context_parallel_size)
        return Budget(tokens, self._is_checkpointed, chunking, self._largest_tree(tokens))

    def fit(self, room: Room) -> Budget:
        """The fastest settings that leave a margin, or else the leanest."""
        demand = self._demand
        usable = Room(_SHARE_OF_ROOM * room.device - _MARGIN, _SHARE_OF_ROOM * room.host)
        wanted = demand.max_tokens or _FEWEST_WITHOUT_CHECKPOINTING
        if not self._policy.runs_in_chunks:
            wanted = max(wanted, demand.longest)
        is_tight = self._bytes(wanted, False, None, self._passes) > usable.device
        checkpointing = self._is_checkpointed or (self._policy.may_checkpoint and is_tight)

        most = _MOST_WITH_IMAGES if self._policy.trains_on_images else _MOST_TOKENS
        fitting = _most(most, lambda count: self._bytes(count, checkpointing, None, self._passes) <= usable.device)
        tokens = demand.max_tokens or max(fitting, _TOKEN_STEP)
        if not self._policy.runs_in_chunks:
            return Budget(tokens, checkpointing)

        sizes = {chunking: self._most_in_chunks(chunking, tokens, usable) for chunking in self._chunkings(tokens)}
        enough = [one for length in (demand.group, demand.longest) for one, size in sizes.items() if size >= length]
        leanest = min(sizes, key=lambda one: (-sizes[one], self._bytes(demand.longest, True, one, self._passes)))
        chunking = enough[0] if enough else leanest
        return Budget(tokens, checkpointing, chunking, sizes[chunking])

    def needs(self, budget: Budget) -> Plan:
        """Of the largest pass that the run is likely to have."""
        demand = self._demand
        if budget.chunking is None:
            return self._plan(max(budget.tokens, demand.longest), budget.checkpointing, None, passes=1)
        plans = [self._plan(budget.tokens, budget.checkpointing, None, passes=1)]
        tree = max(demand.longest, min(demand.group, budget.most_tokens))
        if tree > budget.tokens:
            plans.append(self._plan(tree, True, budget.chunking, passes=1))
        return max(plans, key=lambda plan: sum(plan.values()))

    def refuse_what_cannot_fit(self, room: Room) -> None:
        """Only if even the leanest settings that the user has left open need more than all the room."""
        tokens = self._demand.certain
        needs = [self._bytes(tokens, self._is_checkpointed or self._policy.may_checkpoint, None, passes=1)]
        remedies: list[str] = []
        if self._policy.runs_in_chunks:
            for chunking in self._chunkings(self._demand.max_tokens or _TOKEN_STEP):
                on_host = self._token.on_host(tokens, chunking)
                if on_host <= room.host:
                    needs.append(self._bytes(tokens, True, chunking, passes=1))
                elif not remedies:
                    remedies.append(f"{gibibytes(on_host)} of host memory to offload to, not {gibibytes(room.host)}")
        if min(needs) > room.device:
            raise InputError(
                f"Training on a sequence of {tokens} tokens needs {gibibytes(min(needs))} on each GPU, and weights, "
                f"gradients and optimizer state leave {gibibytes(max(0, room.device))}. Any of these needs less: "
                f"{'; '.join(remedies + self._remedies())}."
            )

    def _remedies(self) -> list[str]:
        policy = self._policy
        remedies = []
        if self._demand.offload_activations is False and policy.runs_in_chunks:
            remedies.append("`offload_activations=True`")
        if not (policy.runs_in_chunks or policy.may_checkpoint or self._is_checkpointed):
            remedies.append("`gradient_checkpointing=True`")
        if policy.reference and policy.reference.source:
            remedies.append("`offload='optimizer'`, under which the reference leaves the GPU")
        remedies.append("a lower `max_prompt_length` or `max_completion_length`")
        remedies.append("`optimizer='adamw_8bit'`, LoRA or QLoRA")
        remedies.append("more GPUs under FSDP2, with `context_parallel_size` for long sequences")
        return remedies

    def _chunkings(self, tokens: int) -> list[Chunking]:
        """The fastest first."""
        demand = self._demand
        offloads = [False, True] if demand.offload_activations is None else [demand.offload_activations]
        sizes = sorted({min(tokens, size) for size in _GPU_CHUNKS}, reverse=True)
        return [Chunking(size, offload, demand.context_parallel_size) for size in sizes for offload in offloads]

    def _most_in_chunks(self, chunking: Chunking, tokens: int, room: Room) -> int:
        def fits(count: int) -> bool:
            on_host = self._passes * self._token.on_host(count, chunking)
            return on_host <= room.host and self._bytes(count, True, chunking, self._passes) <= room.device

        largest = self._largest_tree(tokens)
        return largest if fits(largest) else _most(largest, fits)

    def _largest_tree(self, tokens: int) -> int:
        return _GROWTH * max(tokens, self._demand.longest)

    def _bytes(self, tokens: int, checkpointing: bool, chunking: Chunking | None, passes: int) -> float:
        return sum(self._plan(tokens, checkpointing, chunking, passes).values())

    def _plan(self, tokens: int, checkpointing: bool, chunking: Chunking | None, passes: int) -> Plan:
        logits = logit_bytes(self._trainer, self._policy, tokens, chunking)
        freed = logits if passes == 1 and self._policy.critic is None else 0  # or they wait for another pass
        if chunking is None:
            activations = self._token.at_once(tokens, checkpointing, freed)
        else:
            activations = self._token.in_chunks(tokens, chunking, freed)
        return pass_plan(self._trainer, self._policy, tokens, passes * activations, logits, checkpointing)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """In whole steps, so perhaps 0."""
    counts = range(_TOKEN_STEP, limit + 1, _TOKEN_STEP)
    return _TOKEN_STEP * bisect(counts, False, key=lambda count: not fits(count))
