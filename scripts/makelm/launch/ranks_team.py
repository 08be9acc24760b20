"""How the ranks of a job find each other, and end together.

Each keeps a connection to rank 0, watched by a thread. So a rank that dies is noticed at once,
also while the others wait in a collective, where NCCL would let them hang.
"""

import contextlib
import hmac
import ipaddress
import json
import logging
import os
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from makelm.errors import UserError
from makelm.files import atomic, read_json

log = logging.getLogger(__name__)

Failure = dict[str, Any]
"""A `message`, and whether the cause is `bad_input`."""
OnEnd = Callable[[int, Failure | None], int]
"""Called on rank 0 alone, once, with the first cause. Returns the exit code of all ranks."""

JOIN_SECONDS = 600
_GREETING_SECONDS = 10
_TOKEN_LENGTH = 32
# A node that is cut off closes no connection. These find it out within five minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 20, "TCP_KEEPCNT": 12}


class Team:
    def __init__(self, rank: int, size: int, on_end: OnEnd) -> None:
        self.rank, self.size, self._on_end = rank, size, on_end
        self.address = ""
        self._peers: dict[Connection, int] = {}
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._ending = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def meet(self, path: Path, *, one_node: bool) -> None:
        """Rank 0 writes where it listens to `path`, with a new token. What an earlier attempt
        left there reaches nobody who knows that token, so the others just read again."""
        if self.rank == 0:
            own = "127.0.0.1" if one_node else socket.gethostname()
            self.address = os.environ.get("MAKELM_MASTER_ADDR") or own
            self._receive_all(path)
        else:
            self._find_leader(path)
        self._watcher.start()

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.address).is_loopback
        except ValueError:
            return self.address == "localhost"

    def listen(self) -> socket.socket:
        """A socket on a free port of rank 0."""
        host = self.address if self.on_loopback else ""
        return socket.create_server((host, 0), backlog=socket.SOMAXCONN)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's plain value. Unlike torch's collectives, it may wait for any time."""
        if self.rank:
            self._send({"value": value})
            return list(self._inbox.get()[1])
        values = {0: value} | dict(self._inbox.get() for _ in range(1, self.size))
        ordered = [values[rank] for rank in range(self.size)]
        self._send({"value": ordered})
        return ordered

    def finish(self, code: int) -> NoReturn:
        """Wait until every rank has called this, then end them all with rank 0's exit code."""
        self.gather(None)
        if self.rank:
            self._watcher.join()
        self._exit(code, None)

    def abort(self, code: int, failure: Failure | None = None) -> NoReturn:
        """End every rank now."""
        if self.rank:
            self._send({"exit": code, "failure": failure})
            self._watcher.join(_GREETING_SECONDS)
        elif failure:
            # If this error only echoes another rank's end, the watcher is about to say so.
            self._watcher.join(0.5)
        self._exit(code, failure)

    def _exit(self, code: int, failure: Failure | None) -> NoReturn:
        with self._ending:
            try:
                if self.rank == 0:
                    code = self._on_end(code, failure)
                    self._send({"exit": code, "failure": None})
                elif failure:
                    log.error("rank %d: %s", self.rank, failure["message"])
                sys.stdout.flush()
            finally:
                # A normal exit would wait for collectives that nobody is left to finish.
                os._exit(code)

    def _send(self, message: dict[str, Any]) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):  # The watcher reports a lost rank.
                peer.send_bytes(json.dumps(message).encode())

    def _watch(self) -> None:
        while True:
            for peer in wait(list(self._peers)):
                assert isinstance(peer, Connection)
                try:
                    message = json.loads(peer.recv_bytes())
                except (EOFError, OSError):
                    self._exit(1, {"message": lost(self._peers[peer]), "bad_input": False})
                if "exit" in message:
                    self._exit(message["exit"], message["failure"])
                self._inbox.put((self._peers[peer], message["value"]))

    def _receive_all(self, path: Path) -> None:
        token, limit = secrets.token_hex(_TOKEN_LENGTH // 2), time.monotonic() + JOIN_SECONDS
        with self.listen() as listener:
            card = {"address": self.address, "port": listener.getsockname()[1], "token": token}
            with atomic(path) as temporary:
                temporary.touch(0o600)
                temporary.write_text(json.dumps(card))
            while missing := set(range(1, self.size)) - set(self._peers.values()):
                if time.monotonic() > limit:
                    raise _absent(f"{len(missing)} ranks, such as rank {min(missing)},", path)
                listener.settimeout(1)
                with contextlib.suppress(OSError, ValueError), listener.accept()[0] as link:
                    link.settimeout(_GREETING_SECONDS)
                    with link.makefile("rb") as stream:
                        shown, number = stream.readline(2 * _TOKEN_LENGTH).split()
                    if hmac.compare_digest(shown, token.encode()) and int(number) in missing:
                        link.sendall(b"+")
                        self._keep(link, int(number))
        path.unlink(missing_ok=True)

    def _find_leader(self, path: Path) -> None:
        limit, pause = time.monotonic() + JOIN_SECONDS, 0.02
        while time.monotonic() < limit:
            with contextlib.suppress(OSError, ValueError):
                # NFS remembers that a file was missing until its folder is listed again.
                list(path.parent.iterdir())
                card = read_json(path)
                self.address = card["address"]
                place = (self.address, card["port"])
                with socket.create_connection(place, _GREETING_SECONDS) as link:
                    link.sendall(f"{card['token']} {self.rank}\n".encode())
                    if link.recv(1) == b"+":
                        self._keep(link, 0)
                        return
            time.sleep(pause := min(1.0, 1.5 * pause))
        raise _absent("rank 0", path)

    def _keep(self, link: socket.socket, rank: int) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._peers[Connection(link.detach())] = rank


def lost(rank: int) -> str:
    return (
        f"rank {rank} died, so the others were stopped. If it was killed for its memory, lower "
        "'micro_batch_size' or raise 'memory' in the profile's resources."
    )


def _absent(who: str, path: Path) -> UserError:
    return UserError(
        f"{who} could not be reached in {JOIN_SECONDS} s. Check that every node sees "
        f"{path.parent}, or set MAKELM_MASTER_ADDR to an address of rank 0 that all can reach."
    )
