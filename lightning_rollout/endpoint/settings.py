"""The settings of an endpoint that outside agents call."""

from dataclasses import dataclass, field

from lightning_rollout.errors import InputError, require_count

MAX_BODY_BYTES = 8 << 20
MAX_REQUESTS = 4096


@dataclass
class Endpoint:
    """As a RolloutDataModule's `train`, it trains on the calls that outside agents have rewarded and committed.

    Args:
        port: 0 takes any that is free.
        host: The address to listen on.
        api_key: By default `ROLLOUT_API_KEY`, or else a new one, in the file `api_key` in the Trainer's log folder.
        store: An SQLAlchemy URL. By default `ROLLOUT_STORE`, or else `experiences.sqlite` in that folder.
        retention_days: How long a call waits for its reward, and a group is kept after it was trained on.
        max_body_bytes: A larger request gets 413.
        max_requests: With this many waiting or generating, the next gets 429.
        steps_per_epoch: What Lightning counts as an epoch.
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
        for name in ("port", "max_body_bytes", "max_requests", "steps_per_epoch"):
            require_count(name, getattr(self, name), minimum=int(name != "port"))
        if not (isinstance(self.retention_days, int | float) and self.retention_days > 0):
            raise InputError(f"`retention_days` must be above 0, not {self.retention_days!r}.")
        if self.api_key is not None and not (isinstance(self.api_key, str) and self.api_key.strip()):
            raise InputError("`api_key` must be text that is not empty.")
