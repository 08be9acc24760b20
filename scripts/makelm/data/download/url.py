"""Downloads a URL: resumes, retries, checks the checksum and unpacks."""

import functools
import hashlib
import logging
import re
import shutil
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
import tenacity
import urllib3

from makelm.data.download.archives import unpack
from makelm.data.download.rate_limits import outwait_rate_limit
from makelm.errors import UserError
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)
"""The count starts anew whenever an attempt gets further than any before it."""
TIMEOUT_SECONDS = 60
_TRANSIENT_STATUSES = (408, 425, 500, 502, 503, 504)


class _Transient(Exception):
    """The server may do better when asked again."""


_RETRIED = (_Transient, requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError)


def download_url(context: StepContext) -> dict[str, Any]:
    url, expected = context.settings["url"], context.settings["sha256"].lower()
    context.scratch.mkdir(parents=True, exist_ok=True)
    partial = context.scratch / "download.part"
    partial.touch()
    if (actual := _sha256(partial)) != expected:
        was_resumed = fetch(url, partial)
        if (actual := _sha256(partial)) != expected and was_resumed:
            # The first part may be damaged, or of a file that has changed since.
            partial.write_bytes(b"")
            fetch(url, partial)
            actual = _sha256(partial)
    size = partial.stat().st_size
    if actual != expected:
        partial.unlink()
        raise UserError(
            f"{_shown(url)} has the checksum {actual} ({size:,} bytes), but 'sha256' says "
            f"{expected}. Check the URL; if you trust what it serves now, update 'sha256'."
        )
    if not unpack(partial, context.folder, _shown(url)):
        shutil.move(partial, context.folder / _file_name(url))
    return {"sha256": expected, "size_bytes": size}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_name(url: str) -> str:
    name = PurePosixPath(unquote(urlsplit(url).path)).name.replace("\0", "").lstrip(".")
    return name or "download"


def _shown(url: str) -> str:
    """The URL without its password and query, which may be secret."""
    return re.sub(r"(?<=//)[^/]*@", "", url).partition("?")[0]


def fetch(url: str, partial: Path) -> bool:
    """Complete `partial`, and return whether it was put together from several answers."""
    furthest, first_attempt = partial.stat().st_size, 1

    def count_failures(state: tenacity.RetryCallState) -> int:
        nonlocal furthest, first_attempt
        if (size := partial.stat().st_size) > furthest:
            furthest, first_attempt = size, state.attempt_number
        return state.attempt_number - first_attempt

    def announce(state: Any) -> None:
        log.warning("%s: %s. Trying again.", _shown(url), _cause(state.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_RETRIED)
        & tenacity.retry_if_not_exception_type(requests.exceptions.SSLError),
        stop=lambda state: count_failures(state) == len(RETRY_DELAYS_SECONDS),
        wait=lambda state: (*RETRY_DELAYS_SECONDS, 0)[count_failures(state)],
        before_sleep=announce,
        reraise=True,
    )
    try:
        return retrying(_request_rest, url, partial)
    except requests.exceptions.SSLError as error:
        raise UserError(
            f"{_shown(url)} can't be reached securely ({_cause(error)}). Behind a proxy, "
            "point REQUESTS_CA_BUNDLE at its certificate."
        ) from None
    except _RETRIED as error:
        raise UserError(
            f"{_shown(url)} failed {len(RETRY_DELAYS_SECONDS) + 1} times in a row "
            f"({_cause(error)}). Check the network and run again: the "
            f"{partial.stat().st_size:,} bytes so far are kept."
        ) from None
    except requests.RequestException as error:
        raise UserError(
            f"{_shown(url)} can't be fetched ({type(error).__name__}). Check the URL."
        ) from None


def _cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error)


def _request_rest(url: str, partial: Path) -> bool:
    offset = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    get = functools.partial(
        requests.get, url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS
    )
    with outwait_rate_limit(get, _shown(url)) as response:
        status = response.status_code
        if status == 416 and offset:  # Nothing is left to fetch, so the checksum decides.
            return True
        if status in _TRANSIENT_STATUSES:
            raise _Transient(f"HTTP {status}")
        if status not in (200, 206):
            raise UserError(
                f"{_shown(url)} answers HTTP {status} {response.reason}. Check the URL, "
                "or download the file yourself and name it with 'path'."
            )
        # A server that ignores Range sends everything, and one may start before our offset.
        given = re.match(r"bytes (\d+)-(\d+)/(\d+)?", response.headers.get("Content-Range", ""))
        start = int(given[1]) if status == 206 and given else 0
        with partial.open("r+b") as file:
            file.truncate(start if start <= offset else 0)
            if start > offset:
                raise _Transient("the server sent another part than was asked for")
            file.seek(start)
            # Undecoded, as the checksum is of the bytes that curl or wget would save.
            while block := response.raw.read1(1 << 20, decode_content=False):
                file.write(block)
        if given and given[3] and partial.stat().st_size < int(given[3]):
            raise _Transient("the server sent only a part")
    return start > 0
