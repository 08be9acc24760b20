"""Runs a command on a real pseudo-terminal."""

import os
import pty
import re
import subprocess
import termios
import threading
from contextlib import suppress


class Terminal:
    def __init__(self, command):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (30, 200))
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, start_new_session=True,
            env=os.environ | {"TERM": "xterm"},
        )  # fmt: skip
        os.close(slave)
        self._bytes = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while piece := os.read(self._master, 1 << 16):
                self._bytes += piece
        os.close(self._master)

    def wait(self):
        code = self.process.wait(300)
        self._reader.join(10)
        return code

    @property
    def shown(self):
        """All that was ever on the screen."""
        return re.sub(r"\x1b\[[\d;?]*\w", "", self._bytes.decode(errors="replace"))

    @property
    def screen(self):
        """What is left, after the moves up and the erasures that a live display uses."""
        lines, row = [""], 0
        for code, text in re.findall(r"(\x1b\[[\d;?]*\w|\n)|([^\x1b\n\r]+)", self._bytes.decode()):
            row += {"\n": 1, "\x1b[1A": -1}.get(code, 0)
            lines += [""] * (row + 1 - len(lines))
            lines[row] = "" if code == "\x1b[2K" else lines[row] + text
        return "\n".join(lines)
