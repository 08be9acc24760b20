"""The ranks of a job: their rendezvous, `torch.distributed`'s setup, and their common exit.

Each rank keeps a socket to rank 0, watched by a thread. So a rank that dies is noticed at once,
also while the others wait in a collective, where NCCL would let them hang. `TCPStore` can't do
that part: its server doesn't report a lost client, and its waits hold back signal handlers.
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
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn

from makelm.errors import UserError
from makelm.files import atomic, read_json
from makelm.launch.ranks.local import OWN_RANK, die_with_parent

log = logging.getLogger(__name__)

Failure = dict[str, Any]
"""A `message`, and whether the cause is `bad_input`."""
OnEnd = Callable[[int, Failure | None], int]
"""Called on rank 0 alone, once, with the first cause. Returns the exit code of all ranks."""

# Within a Slurm allocation, mpiexec's ranks all inherit one SLURM_PROCID, so it comes last.
RANK_VARIABLES = (OWN_RANK, "PMIX_RANK", "SLURM_PROCID")
_LOCAL_RANK_VARIABLES = (
    OWN_RANK, "PLE_RANK_ON_NODE", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID",
)  # fmt: skip
# These tell attempts apart even while an earlier one is still waiting for its ranks.
_ATTEMPT_VARIABLES = ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "PJM_JOBID")
# Long enough for rank 0 to write a large checkpoint. Dead ranks are found without it.
_COLLECTIVE_TIMEOUT = timedelta(hours=2)
_RENDEZVOUS_SECONDS = 600
_HANDSHAKE_SECONDS = 10
_TOKEN_LENGTH = 32
# A node that is cut off closes no connection. These find it out within five minutes.
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 20, "TCP_KEEPCNT": 12}


def find_rank(num_ranks: int) -> int:
    """This process's rank, from the variables of whatever started it."""
    rank = _first_set(RANK_VARIABLES)
    if not rank.isdecimal():
        raise UserError("neither SLURM_PROCID nor PMIX_RANK is set. Start with srun or mpiexec.")
    if int(rank) >= num_ranks:
        raise UserError(
            f"rank {rank} was started, but the job has {num_ranks} ranks. Make the scheduler's "
            "options agree with 'nodes' and 'ranks_per_node' in the profile."
        )
    return int(rank)


class ProcessGroup:
    def __init__(self, rank: int, size: int, on_end: OnEnd = lambda code, _: code) -> None:
        self.rank, self.size, self._on_end = rank, size, on_end
        self.address = ""
        self._peers: dict[Connection, int] = {}
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._ending = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def rendezvous(self, folder: Path, name: str, *, one_node: bool) -> None:
        """Rank 0 writes its address and a new token to a file under `folder`. A file left by an
        earlier attempt leads to nobody who knows its token, so the others just read it again."""
        if OWN_RANK in os.environ:
            die_with_parent()
        attempt = [os.environ[one] for one in _ATTEMPT_VARIABLES if one in os.environ]
        path = folder / "ranks" / f"{'-'.join([name, *attempt])}.json"
        if self.rank == 0:
            own = "127.0.0.1" if one_node else socket.gethostname()
            self.address = os.environ.get("MAKELM_MASTER_ADDR") or own
            self._accept_ranks(path)
        else:
            self._connect_to_rank_zero(path)
        self._watcher.start()

    def init_collectives(self, *, gpus: bool) -> None:
        """Set up `torch.distributed`: NCCL with GPUs, and else gloo."""
        import torch
        from torch import distributed

        local_rank = _first_set(_LOCAL_RANK_VARIABLES)
        device = int(local_rank) if local_rank.isdecimal() else self.rank
        # Without a GPU the engine says what is wrong, in better words than NCCL.
        backend = "nccl" if gpus and torch.cuda.is_available() else "gloo"
        if backend == "nccl":
            # A scheduler may show each rank only its own GPU.
            device %= torch.cuda.device_count()
            torch.cuda.set_device(device)
        if self._on_loopback and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        # DeepSpeed reads these.
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size), LOCAL_RANK=str(device))
        listener = self._listen() if self.rank == 0 else None
        port = self.gather(listener and listener.getsockname()[1])[0]
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            self.address, port, self.size, self.rank == 0, _COLLECTIVE_TIMEOUT,
            master_listen_fd=listener.detach() if listener else None,
        )  # fmt: skip
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=_COLLECTIVE_TIMEOUT
        )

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
            self._watcher.join(_HANDSHAKE_SECONDS)
        elif failure:
            # If this error only echoes another rank's end, the watcher is about to say so.
            self._watcher.join(0.5)
        self._exit(code, failure)

    @property
    def _on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.address).is_loopback
        except ValueError:
            return self.address == "localhost"

    def _listen(self) -> socket.socket:
        """A socket on a free port of rank 0."""
        host = self.address if self._on_loopback else ""
        return socket.create_server((host, 0), backlog=socket.SOMAXCONN)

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
                    self._exit(1, rank_died(self._peers[peer]))
                if "exit" in message:
                    self._exit(message["exit"], message["failure"])
                self._inbox.put((self._peers[peer], message["value"]))

    def _accept_ranks(self, path: Path) -> None:
        token, limit = secrets.token_hex(_TOKEN_LENGTH // 2), time.monotonic() + _RENDEZVOUS_SECONDS
        with self._listen() as listener:
            host = {"address": self.address, "port": listener.getsockname()[1], "token": token}
            with atomic(path) as temporary:
                temporary.touch(0o600)
                temporary.write_text(json.dumps(host))
            while missing := set(range(1, self.size)) - set(self._peers.values()):
                if time.monotonic() > limit:
                    raise _unreachable(f"{len(missing)} ranks, such as rank {min(missing)},", path)
                listener.settimeout(1)
                with contextlib.suppress(OSError, ValueError), listener.accept()[0] as link:
                    link.settimeout(_HANDSHAKE_SECONDS)
                    with link.makefile("rb") as stream:
                        shown, number = stream.readline(2 * _TOKEN_LENGTH).split()
                    if hmac.compare_digest(shown, token.encode()) and int(number) in missing:
                        link.sendall(b"+")
                        self._add_peer(link, int(number))
        path.unlink(missing_ok=True)

    def _connect_to_rank_zero(self, path: Path) -> None:
        limit, pause = time.monotonic() + _RENDEZVOUS_SECONDS, 0.02
        while time.monotonic() < limit:
            with contextlib.suppress(OSError, ValueError):
                # NFS remembers that a file was missing until its folder is listed again.
                list(path.parent.iterdir())
                host = read_json(path)
                self.address = host["address"]
                place = (self.address, host["port"])
                with socket.create_connection(place, _HANDSHAKE_SECONDS) as link:
                    link.sendall(f"{host['token']} {self.rank}\n".encode())
                    if link.recv(1) == b"+":
                        self._add_peer(link, 0)
                        return
            time.sleep(pause := min(1.0, 1.5 * pause))
        raise _unreachable("rank 0", path)

    def _add_peer(self, link: socket.socket, rank: int) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._peers[Connection(link.detach())] = rank


def rank_died(rank: int) -> Failure:
    message = (
        f"rank {rank} died, so the others were stopped. If it was killed for its memory, lower "
        "'micro_batch_size' or raise 'memory' in the profile's resources."
    )
    return {"message": message, "bad_input": False}


def _first_set(variables: tuple[str, ...]) -> str:
    return next((os.environ[name] for name in variables if name in os.environ), "")


def _unreachable(who: str, path: Path) -> UserError:
    return UserError(
        f"{who} could not be reached in {_RENDEZVOUS_SECONDS} s. Check that every node sees "
        f"{path.parent}, or set MAKELM_MASTER_ADDR to an address of rank 0 that all can reach."
    )
