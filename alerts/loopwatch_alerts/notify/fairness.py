"""Shares a rate-limited channel fairly among services."""

from collections.abc import Sequence

from loopwatch_alerts.store.deliveries import PendingBatch

MAX_CRITICAL_IN_A_ROW = 4  # then another service's warning has a turn, or a flood of critical alerts would starve it


class FairOrder:
    """Sorts batches: critical alerts first, and among equals the service that has waited longest."""

    def __init__(self) -> None:
        self._count = self._critical_in_a_row = 0
        self._last_turns: dict[str, int] = {}  # by service

    def in_order(self, batches: Sequence[PendingBatch]) -> list[PendingBatch]:
        """Batches that tie keep their order."""
        waiting = {batch.service for batch in batches}
        self._last_turns = {service: turn for service, turn in self._last_turns.items() if service in waiting}

        def rank(batch: PendingBatch) -> tuple[int, int]:
            turn, is_not_critical = self._last_turns.get(batch.service, 0), not batch.is_critical
            return (
                (turn, is_not_critical) if self._critical_in_a_row >= MAX_CRITICAL_IN_A_ROW else (is_not_critical, turn)
            )

        return sorted(batches, key=rank)

    def record_sent(self, batch: PendingBatch) -> None:
        self._count += 1
        self._last_turns[batch.service] = self._count
        is_streak = batch.is_critical and self._critical_in_a_row < MAX_CRITICAL_IN_A_ROW
        self._critical_in_a_row = self._critical_in_a_row + 1 if is_streak else 0
