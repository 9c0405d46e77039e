"""The lease, with several servers' turns interleaved by hand on a clock that the test moves."""

import random
from contextlib import suppress

import pytest

from loopwatch_alerts.engine.runtime.lease import LEASE_DURATION, STALE_CLAIM_TIMEOUT, Lease
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.claims import ClaimStore
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.upkeep import DAY
from tests.support.story import NOON


class World(ClaimStore):
    """The store and the clocks. `meanwhile` runs before and after each query, as other processes would."""

    def __init__(self, stores):
        super().__init__(stores.database)
        self.elapsed = self.stepped = 0.0
        self.meanwhile = lambda: None

    def lease(self):
        return Lease(self, Clock(lambda: NOON + self.elapsed + self.stepped, lambda: self.elapsed))

    def write(self, *arguments):
        self.meanwhile()
        super().write(*arguments)
        self.meanwhile()

    def active(self):
        found = super().active()
        self.meanwhile()
        return found

    def once(self, action):
        def act():
            self.meanwhile = lambda: None
            action()

        self.meanwhile = act


@pytest.fixture
def world(stores):
    return World(stores)


def test_a_lone_server_takes_it_at_once_and_a_clean_stop_hands_over_at_once(world):
    first, second = world.lease(), world.lease()
    assert first.take() and not second.take()
    first.release()
    assert second.take() and not first.is_held


def test_of_two_that_both_found_it_free_one_gets_it(world):
    first, second = world.lease(), world.lease()
    world.once(second.take)
    assert not first.take()
    assert second.is_held


@pytest.mark.parametrize("step", [0, DAY, -DAY])
def test_a_holder_that_renews_keeps_it_whatever_the_time_of_day_does(world, step):
    holder, other = world.lease(), world.lease()
    holder.take()
    for _ in range(8):
        world.elapsed += 5
        world.stepped += step
        assert not other.take()
        holder.renew(7.0)
    assert holder.is_held and other.leader_lag() == 7.0 and not other.is_abandoned()


def test_a_silent_holder_stops_before_another_starts_and_cannot_come_back(world):
    holder, other = world.lease(), world.lease()
    assert holder.take() and not other.take()
    world.elapsed = LEASE_DURATION
    assert not holder.is_held and not other.take() and other.leader_lag() is None
    world.elapsed = STALE_CLAIM_TIMEOUT
    assert other.take()
    holder.renew(0.0)
    assert not holder.take() and other.is_held


def test_a_renewal_that_lands_after_the_takeover_revives_nothing(world):
    holder, other = world.lease(), world.lease()
    assert holder.take() and not other.take()

    def take_over():
        world.elapsed = STALE_CLAIM_TIMEOUT
        other.take()

    world.once(take_over)
    holder.renew(0.0)
    assert other.is_held and not holder.is_held and len(world.active()) == 1


def test_a_holder_whose_clock_stood_still_learns_of_the_takeover_when_it_renews(world):
    suspended, other = Lease(world, Clock(lambda: NOON, lambda: 0.0)), world.lease()
    assert suspended.take() and not other.take()
    world.elapsed = STALE_CLAIM_TIMEOUT
    assert other.take()
    suspended.renew(0.0)
    assert not suspended.is_held


def test_it_is_abandoned_when_nobody_takes_over(world):
    lease = world.lease()
    assert lease.is_abandoned()
    lease.take()
    lease.release()
    assert not lease.is_abandoned()
    world.elapsed = 31
    assert lease.is_abandoned()


@pytest.mark.parametrize("seed", range(3))
def test_no_mix_of_races_pauses_and_outages_makes_two_holders_or_leaves_none(world, seed):
    chance, leases, busy = random.Random(seed), [world.lease() for _ in range(3)], set()

    def turn():
        if idle := [lease for lease in leases if lease not in busy]:
            busy.add(lease := chance.choice(idle))
            with suppress(StoreError):
                chance.choice([lease.take, lease.take, lambda: lease.renew(0.0), lease.release])()
            busy.remove(lease)
        assert sum(lease.is_held for lease in leases) <= 1

    def meanwhile():
        world.elapsed += chance.choice([0] * 10 + [1, 4, 12, 25])
        if chance.random() < 0.4:
            turn()
        if chance.random() < 0.05:
            raise StoreError("down")

    world.meanwhile = meanwhile
    for _ in range(60):
        turn()
    world.meanwhile = lambda: None
    for _ in range(6):
        world.elapsed += 5
        for lease in leases:
            lease.renew(0.0)
            lease.take()
    assert sum(lease.is_held for lease in leases) == 1
