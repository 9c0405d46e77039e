"""Whose message goes next, on a channel that takes one at a time."""

from collections.abc import Sequence

from loopwatch_alerts.store.deliveries import Batch

CRITICAL_IN_A_ROW = 4  # then another service's warning has a turn, or a flood of critical alerts would starve it


class Turns:
    """Critical alerts go first, and the service that has waited longest among them."""

    def __init__(self) -> None:
        self._count = self._critical_in_a_row = 0
        self._last_turns: dict[str, int] = {}  # by service

    def in_order(self, batches: Sequence[Batch]) -> list[Batch]:
        """Batches that tie keep their order."""
        waiting = {batch.service for batch in batches}
        self._last_turns = {service: turn for service, turn in self._last_turns.items() if service in waiting}

        def place(batch: Batch) -> tuple[int, int]:
            turn, is_lesser = self._last_turns.get(batch.service, 0), not batch.is_critical
            return (turn, is_lesser) if self._critical_in_a_row >= CRITICAL_IN_A_ROW else (is_lesser, turn)

        return sorted(batches, key=place)

    def take(self, batch: Batch) -> None:
        self._count += 1
        self._last_turns[batch.service] = self._count
        is_streak = batch.is_critical and self._critical_in_a_row < CRITICAL_IN_A_ROW
        self._critical_in_a_row = self._critical_in_a_row + 1 if is_streak else 0
