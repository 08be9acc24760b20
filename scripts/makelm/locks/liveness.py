"""Tells whether the holder of a lease lives, and waits for a lease until none does."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from makelm.locks import lease as leases
from makelm.locks import machine
from makelm.locks.flocks import NO_SCOPE
from makelm.locks.lease import Holder, Lease

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Observation:
    renewals: int
    since: float
    """By this process's monotonic clock, so that no other node's clock matters."""
    was_renewed: bool


_observations: dict[str, _Observation] = {}


def acquire(lease: Lease, when_busy: Callable[[], None]) -> None:
    """The caller has the flock, so another holder in the same scope is dead."""
    pause, announced = 0.002, False
    while True:
        conflicts = lease.conflicts()
        if not conflicts and lease.try_acquire():
            return
        for holder in conflicts:
            alive = _is_alive(lease.path, holder, lease.holder.flock_scope)
            if alive:
                when_busy()
            elif alive is False:
                leases.revoke(lease.path, holder)
            elif not announced:
                announced = True
                log.info(
                    "%s was locked by %s. Waiting up to %d s to see whether that still runs.",
                    lease.path, holder, leases.EXPIRY_SECONDS,
                )  # fmt: skip
        # At random, so that two who got in each other's way don't again.
        pause = min(2 * pause, leases.RENEW_SECONDS / 5)
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1))


def is_current(path: Path, holder: Holder, free_scope: str) -> bool:
    """Waits only for a lease that looks expired, and only to rule out a wrong clock."""
    token = holder.token
    while (alive := _is_alive(path, holder, free_scope)) is None and _looks_expired(holder):
        time.sleep(leases.RENEW_SECONDS / 10)
        listed = [each for each in leases.holders(path) if each.token == token]
        if not listed:
            return False
        holder = listed[0]
    return alive is not False


def _is_alive(path: Path, holder: Holder, free_scope: str) -> bool | None:
    """None if it is too soon to say. In `free_scope`, no flock of the holder's kind is held."""
    if holder.machine == machine.identity() != machine.UNKNOWN:
        with suppress(FileNotFoundError):
            if (bound := machine.is_bound(leases.beacon_name(path, holder.token))) is not None:
                return bound
    if holder.flock_scope == free_scope != NO_SCOPE:
        return False
    if holder.token not in _observations and _looks_expired(holder):
        # A crash leaves many. Watched together, they cost one wait.
        for sibling in leases.leased_paths(path.parent):
            for other in leases.holders(sibling):
                _observe(other)
    seen = _observe(holder)
    silence = time.monotonic() - seen.since
    if seen.was_renewed:
        return silence < leases.EXPIRY_SECONDS
    limit = leases.WATCH_SECONDS if _looks_expired(holder) else leases.EXPIRY_SECONDS
    return None if silence < limit else False


def _observe(holder: Holder) -> _Observation:
    seen = _observations.get(holder.token)
    if seen is None or seen.renewals < holder.renewals:
        seen = _Observation(holder.renewals, time.monotonic(), was_renewed=seen is not None)
        _observations[holder.token] = seen
    return seen


def _looks_expired(holder: Holder) -> bool:
    # A date far ahead says no more than one far back.
    return abs(time.time() - holder.renewed_at) > leases.EXPIRY_SECONDS
