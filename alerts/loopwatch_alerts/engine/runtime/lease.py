"""Elects the leader among the servers on one ClickHouse database.

The store has no compare-and-set, but a read sees every earlier write. So a server writes a claim, then reads, and holds
the lease if its claim is the only one. Of two that claim at once, at least one sees the other. Then the claim with the
lowest id stays, and the rest are withdrawn.

A claim lasts LEASE_DURATION from just before its last renewal. Others end it once they have seen no renewal for
STALE_CLAIM_TIMEOUT. Each side measures with its own steady clock, so no time of day is ever compared.
"""

import secrets
from dataclasses import dataclass

from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.claims import ClaimStore, StoredClaim

# All in seconds.
LOOK_EVERY = 0.5
RENEW_EVERY = 2.0
LEASE_DURATION = 10.0  # outlasts a few slow or failed renewals
STALE_CLAIM_TIMEOUT = 22.0  # leaves a request that began at the last moment its 10 seconds, and time to record it
TAKEOVER_TIMEOUT = 30.0


@dataclass
class _Claim:
    id: str
    good_until: float  # in steady time
    renewals: int = 0
    is_stored: bool = False
    has_won: bool = False


class Lease:
    """One server's side of the election. Call `take` and `release` on one thread, and `renew` on another."""

    def __init__(self, claims: ClaimStore, clock: Clock) -> None:
        self._claims, self._clock = claims, clock
        self._own: _Claim | None = None
        self._first_seen: dict[tuple[str, int], float] = {}  # by another claim's id and its count of renewals

    @property
    def is_held(self) -> bool:
        """Whether this process holds the lease at this moment. It makes no query."""
        own = self._own
        return own is not None and own.has_won and self._is_good(own)

    def take(self) -> bool:
        """Call it only while no work goes on under an earlier lease, since it gives that one up."""
        if self._own and not self._is_good(self._own):
            self.release()
        if not self._own:
            if self._other_claims():
                return False
            self._own = _Claim(secrets.token_hex(8), self._clock.steady() + LEASE_DURATION)
        own = self._own
        if not own.has_won:
            if not own.is_stored:
                self._write(own, 0.0)
            others = self._other_claims()
            own.has_won = not others
            if others and min(others) < own.id:
                self.release()
        return self.is_held

    def renew(self, lag: float) -> None:
        own = self._own
        if own and own.has_won and self._is_good(own):
            self._write(own, lag)
            if own.id not in self._claims.active():  # steady time stands still while a machine is suspended
                own.good_until = float("-inf")

    def release(self) -> None:
        if own := self._own:
            own.good_until = float("-inf")
            self._claims.end(own.id, self._clock.now())
            self._own = None

    def leader_lag(self) -> float | None:
        """The leader's lag at its last renewal, or None if there is no leader."""
        now = self._clock.now()
        fresh = (claim.lag for claim in self._claims.active().values() if abs(now - claim.written_at) < LEASE_DURATION)
        return max(fresh, default=None)

    def is_abandoned(self) -> bool:
        """Whether nobody has held it for longer than a takeover lasts."""
        now = self._clock.now()
        return not self._claims.any_written_between(now - TAKEOVER_TIMEOUT, now + TAKEOVER_TIMEOUT)

    def _is_good(self, claim: _Claim) -> bool:
        return self._clock.steady() < claim.good_until

    def _write(self, own: _Claim, lag: float) -> None:
        began = self._clock.steady()
        own.renewals += 1
        self._claims.write(own.id, StoredClaim(own.renewals, self._clock.now(), lag))
        own.is_stored = True
        if self._is_good(own):  # a renewal that took too long may have come after another server's last check
            own.good_until = began + LEASE_DURATION

    def _other_claims(self) -> set[str]:
        """The ids of other servers' claims that may still be valid. It ends those that have gone unrenewed."""
        asked = self._clock.steady()
        active = self._claims.active()
        answered, own_id = self._clock.steady(), self._own and self._own.id
        versions = [(claim_id, claim.renewals) for claim_id, claim in active.items() if claim_id != own_id]
        self._first_seen = {version: self._first_seen.get(version, answered) for version in versions}
        others = set()
        for (claim_id, _), first_seen in self._first_seen.items():
            if asked - first_seen >= STALE_CLAIM_TIMEOUT:
                self._claims.end(claim_id, self._clock.now())
            else:
                others.add(claim_id)
        return others
