"""Counts the failures of users' code, and stops the run when they are the rule."""

import warnings
from collections import deque

from lightning_rollout.errors import RolloutError

_RECENT = 32  # a small rollout is judged together with those before it


class Failures:
    """Counts the outcomes of one kind of call. It warns of the first failures, and raises when there are too many.

    Args:
        what: Names the calls in messages, such as "episodes".
        outcome: Says in the warning what becomes of those that fail.
        error: The kind of error to raise.
        max_ratio: The largest share of the calls that may fail.
        min_failures: Fewer failures than this do not stop the run, once a call has succeeded.
        known_to_work: Applies `min_failures` from the start, as if a call had succeeded.
    """

    def __init__(
        self,
        what: str,
        outcome: str,
        error: type[RolloutError],
        max_ratio: float,
        min_failures: int,
        known_to_work: bool = False,
    ) -> None:
        self._what = what
        self._outcome = outcome
        self._error = error
        self._max_ratio = max_ratio
        self._min_failures = min_failures
        self._known_to_work = known_to_work
        self._new: deque[str | None] = deque()  # the outcomes since the last review
        self._recent: deque[str | None] = deque(maxlen=_RECENT)
        self._total = 0
        self._warn_at = 1

    def note(self, failure: str | None) -> None:
        """Records one call, with the cause of its failure or None for a success. Any thread may call this."""
        self._new.append(failure)

    def review_early(self, running: int) -> None:
        """Raises during a rollout, if too many calls have failed already.

        Failures often end sooner than successes, so the calls that are still `running` count as successes.
        """
        new = list(self._new)
        judged = [*self._recent, *new][-max(_RECENT, len(new)) :]
        causes = list(filter(None, judged))
        has_evidence = len(causes) == len(judged) or len(judged) >= _RECENT
        is_over_ratio = len(causes) > self._max_ratio * (len(judged) + running)
        if has_evidence and is_over_ratio and len(causes) >= self._min_failures:
            raise self._too_many(len(causes), len(judged), causes[-1])

    def review(self) -> None:
        """After a rollout: raises if too many calls failed, and otherwise warns each time the total grows tenfold."""
        new = [self._new.popleft() for _ in range(len(self._new))]
        self._recent.extend(new)
        if None in new:
            self._known_to_work = True
        causes = list(filter(None, new))
        if not causes:
            return
        self._total += len(causes)
        judged = new if len(new) >= _RECENT else self._recent
        failed = sum(map(bool, judged))
        is_over_ratio = failed > self._max_ratio * len(judged)
        if is_over_ratio and (failed >= self._min_failures or not self._known_to_work):
            raise self._too_many(failed, len(judged), causes[0])
        if self._total >= self._warn_at:
            self._warn_at = 10 * self._total
            warnings.warn(f"{self._total} {self._what} failed so far, and {self._outcome}. {causes[0]}", stacklevel=1)

    def _too_many(self, failed: int, total: int, cause: str) -> RolloutError:
        return self._error(f"{failed} of {total} {self._what} failed, which is over `max_failure_ratio`. {cause}")
