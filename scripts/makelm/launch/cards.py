"""Hands out this machine's GPUs: `python -m makelm.launch.cards COUNT GROUPS COMMAND...`.

A card is taken by `flock` on a file, which the command inherits. So it is free again however the
job ends, and runs in other workdirs keep off it too.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from makelm.errors import UserError

VISIBLE = "CUDA_VISIBLE_DEVICES"

Groups = list[dict[str, str]]
"""Of each card, its id for CUDA and the name of its lock: its UUID, where that is known."""


def installed_cards() -> dict[str, str] | None:
    """UUIDs by index, or None where the driver can't say."""
    if not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    cards = dict(re.findall(r"^GPU (\d+):.*\(UUID: ([\w-]+)\)", listing, re.MULTILINE))
    return cards | {name: name for name in re.findall(r"UUID: (MIG-[\w-]+)", listing)}


def usable_groups(groups: list[list[str]]) -> Groups:
    """The profile's groups, or with none all cards as one, less those that are not visible."""
    installed, inherited = installed_cards(), os.environ.get(VISIBLE)

    def lock_name(card: str) -> str | None:
        if installed is None:
            return card
        # CUDA takes any unique start of a UUID.
        by_uuid = (uuid for uuid in installed.values() if "-" in card and uuid.startswith(card))
        return installed.get(card) or next(by_uuid, None)

    if inherited is None:
        visible = [card for card in installed or {} if card.isdecimal()]
    else:
        given = (card.strip() for card in inherited.split(","))
        visible = [card for card in given if re.fullmatch(r"\w[\w-]*", card) and lock_name(card)]
    if not visible:
        cause = f"{VISIBLE} is '{inherited}'" if inherited is not None else "nvidia-smi lists none"
        raise UserError(
            f"the profile asks for GPUs, but there is none to use: {cause}. "
            "Use the profile local, or remove 'gpus' and 'gpu_groups' from this one."
        )
    for card in (card for group in groups for card in group):
        if not lock_name(card):
            raise UserError(
                f"'gpu_groups' names card {card}, but this machine has only "
                f"{', '.join(installed or {})}. Correct the profile."
            )
    allowed = {lock_name(card) for card in visible}
    usable = [
        {card: name for card in group if (name := lock_name(card))
         and (inherited is None or name in allowed)}
        for group in groups or [visible]
    ]  # fmt: skip
    if not any(usable):
        raise UserError(f"{VISIBLE} is '{inherited}', which leaves no card of 'gpu_groups'.")
    return [group for group in usable if group]


def command_prefix(groups: Groups, count: int) -> list[str]:
    """The words before a command that make it wait for `count` cards, and see only them."""
    return [sys.executable, "-P", "-m", __name__, str(count), json.dumps(groups)]


def jobs_at_once(groups: Groups, count: int) -> int:
    """How many jobs of `count` cards fit."""
    return sum(len(group) // count for group in groups) or sum(map(len, groups)) // count


def take(groups: Groups, count: int) -> dict[str, int]:
    """Lock `count` cards if they are free now, and return their descriptors by id.

    They lie in one group. Only a job that is larger than every group takes several, whole.
    """
    spans = count > max(map(len, groups))
    held: dict[str, int] = {}
    for group in groups:
        free = _lock_free(group, len(group) if spans else count)
        if len(free) == (len(group) if spans else count):
            held |= free
            if len(held) >= count:
                return held
        else:
            _release(free)
    _release(held)
    return {}


def _lock_free(group: dict[str, str], limit: int) -> dict[str, int]:
    # Not TMPDIR, which may differ between two runs on one machine.
    folder = Path(os.environ.get("MAKELM_CARD_LOCKS") or f"/tmp/makelm-cards-{os.getuid()}")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    held: dict[str, int] = {}
    for card, name in group.items():
        if len(held) < limit:
            descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held[card] = descriptor
            except BlockingIOError:
                os.close(descriptor)
    return held


def _release(held: dict[str, int]) -> None:
    for descriptor in held.values():
        os.close(descriptor)


def main() -> None:
    count, groups, command = int(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
    tries = 0
    while not (held := take(groups, count)):
        if (tries := tries + 1) == 25:
            print("Waiting for GPUs that other jobs hold.", file=sys.stderr, flush=True)
        time.sleep(0.2)
    for descriptor in held.values():
        os.set_inheritable(descriptor, True)
    if VISIBLE not in os.environ:
        # CUDA would count the fastest card first, unlike nvidia-smi.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    os.environ[VISIBLE] = ",".join(list(held)[:count])
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
