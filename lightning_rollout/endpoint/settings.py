"""The settings of an endpoint that outside agents call."""

from dataclasses import dataclass, field

from lightning_rollout.errors import InputError, require_count

MAX_BODY_BYTES = 8 << 20
MAX_REQUESTS = 4096


@dataclass
class Endpoint:
    """An OpenAI-compatible server for outside agents, as the source of a run's training data.

    Give it to `RolloutDataModule` as `train`. The run trains on the calls that agents have rewarded through
    /feedback and grouped through /commit.

    Args:
        port: The port to listen on. 0 takes any that is free.
        host: The address to listen on.
        api_key: By default `ROLLOUT_API_KEY`, or else a new one, in the file `api_key` in the Trainer's log folder.
        store: An SQLAlchemy URL. By default `ROLLOUT_STORE`, or else `experiences.sqlite` in that folder.
        retention_days: How long a call waits for its reward, and a group is kept after it was trained on.
        max_body_bytes: A larger request gets 413.
        max_requests: With this many waiting or generating, the next gets 429.
        steps_per_epoch: What Lightning counts as an epoch.

    Example::

        data = RolloutDataModule(Endpoint(port=8000), prompts_per_step=8)
        L.Trainer(callbacks=[RolloutCallback()], max_steps=1000).fit(model, datamodule=data)
    """

    port: int = 8000
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    store: str | None = field(default=None, repr=False)
    retention_days: float = 7.0
    max_body_bytes: int = MAX_BODY_BYTES
    max_requests: int = MAX_REQUESTS
    steps_per_epoch: int = 1000
    url: str | None = field(default=None, init=False)  # while it serves

    def __post_init__(self) -> None:
        require_count("port", self.port, minimum=0)
        require_count("max_body_bytes", self.max_body_bytes)
        require_count("max_requests", self.max_requests)
        require_count("steps_per_epoch", self.steps_per_epoch)
        if not (isinstance(self.retention_days, int | float) and self.retention_days > 0):
            raise InputError(f"`retention_days` must be above 0, not {self.retention_days!r}.")
        if self.api_key is not None and not (isinstance(self.api_key, str) and self.api_key.strip()):
            raise InputError("`api_key` must be text that is not empty.")
