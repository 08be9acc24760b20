"""Ends the launcher: at SIGTERM, or when it can no longer follow its jobs.

Snakemake answers SIGTERM by waiting for every running job, which may take days. Here the jobs on
this machine are told to save and stop. Submitted jobs run on, and the next run waits for them.
"""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

TERMINATED = 128 + signal.SIGTERM
_GRACE_SECONDS = 60


class Termination:
    def __init__(self) -> None:
        self.exit_code: int | None = None
        """Set once the launcher is ending."""
        self.scripts: Path | None = None
        """The folder of the launch's job scripts."""

    def handle_sigterm(self) -> None:
        """Call from the main thread, before Snakemake makes its scheduler."""
        from snakemake.scheduling.job_scheduler import JobScheduler

        signal.signal(signal.SIGTERM, self._on_sigterm)
        # The scheduler installs this method as its own handler.
        JobScheduler.exit_gracefully = self._on_sigterm

    def begin(self, exit_code: int) -> None:
        """Stop local jobs, and make sure that the process ends even if another thread is stuck."""
        if self.exit_code is None:
            self.exit_code = exit_code
            threading.Thread(target=self._enforce, args=[exit_code], daemon=True).start()

    def _on_sigterm(self, *_: Any) -> None:
        # A repeated signal must not break into the cleanup that the first one began.
        if self.exit_code is None:
            self.begin(TERMINATED)
            raise SystemExit(TERMINATED)

    def _enforce(self, exit_code: int) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            # Repeated, since a job may be just starting.
            self._stop_local_jobs()
            time.sleep(1)
        with suppress(OSError):
            os.write(2, f"makelm: not stopped after {_GRACE_SECONDS} s; ending now.\n".encode())
        os._exit(exit_code)

    def _stop_local_jobs(self) -> None:
        """Signal each job's script and its worker, which passes the signal on to its ranks."""
        import psutil

        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(Path(word).parent == self.scripts for word in process.cmdline()[-1:]):
                    for target in (process, *process.children()):
                        target.terminate()
