"""Counts the failures of users' code, and stops the run when they are the rule."""

import warnings
from collections import deque

from lightning_rollout.errors import RolloutError

_RECENT = 32  # a small rollout is judged together with those before it


class Failures:
    """
    Args:
        what: Such as "episodes".
        outcome: What becomes of one that fails.
        error: Raised when over `limit` of them fail, and at least `least`.
        proven: If false, `least` applies only once one has succeeded.
    """

    def __init__(
        self, what: str, outcome: str, error: type[RolloutError], limit: float, least: int, proven: bool = False
    ) -> None:
        self._what, self._outcome, self._error = what, outcome, error
        self._limit, self._least, self._proven = limit, least, proven
        self._new: deque[str | None] = deque()
        self._recent: deque[str | None] = deque(maxlen=_RECENT)
        self._total, self._warn_at = 0, 1

    def note(self, failure: str | None) -> None:
        """From any thread. None is a success."""
        self._new.append(failure)

    def review_early(self, running: int) -> None:
        """Within a rollout, whose failures may come first. So those that are `running` count as successes."""
        new = list(self._new)
        judged = [*self._recent, *new][-max(_RECENT, len(new)) :]
        causes = list(filter(None, judged))
        is_telling = len(causes) == len(judged) or len(judged) >= _RECENT
        if is_telling and len(causes) >= self._least and len(causes) > self._limit * (len(judged) + running):
            raise self._too_many(len(causes), len(judged), causes[-1])

    def review(self) -> None:
        new = [self._new.popleft() for _ in range(len(self._new))]
        self._recent.extend(new)
        self._proven |= None in new
        if not (causes := list(filter(None, new))):
            return
        judged = new if len(new) >= _RECENT else self._recent
        failed, self._total = sum(map(bool, judged)), self._total + len(causes)
        if failed > self._limit * len(judged) and (failed >= self._least or not self._proven):
            raise self._too_many(failed, len(judged), causes[0])
        if self._total >= self._warn_at:
            self._warn_at = 10 * self._total
            warnings.warn(f"{self._total} {self._what} failed so far, and {self._outcome}. {causes[0]}", stacklevel=1)

    def _too_many(self, failed: int, total: int, cause: str) -> RolloutError:
        return self._error(f"{failed} of {total} {self._what} failed, which is over `max_failure_ratio`. {cause}")
