"""Waits out HTTP 429 for as long as the server asks, and says so."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from makelm.errors import UserError

log = logging.getLogger(__name__)

Response = TypeVar("Response")

MAX_WAIT_SECONDS = 3600
"""For one request. The hub's windows last 5 minutes, but a shared address may use up several."""
_BACKOFF = tenacity.wait_exponential(max=300)


def outwait_rate_limit(request: Callable[[], Response], server: str, hint: str = "") -> Response:
    """The first response that is not HTTP 429. `hint` says how to get a higher limit."""
    hint = f" {hint}".rstrip()

    def wait(state: Any) -> float:
        (refusal := state.outcome.result()).close()
        # Servers round down. The backoff keeps us from hammering one that always says "now".
        return max(_asked_seconds(refusal.headers) + 1, _BACKOFF(state))

    def announce(state: tenacity.RetryCallState) -> None:
        log.warning(
            "%s limits the rate of requests. Waiting %d s, then going on.%s",
            server, state.upcoming_sleep, hint if state.attempt_number == 1 else "",
        )  # fmt: skip

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda response: response.status_code == 429),
            stop=lambda state: state.idle_for + state.upcoming_sleep > MAX_WAIT_SECONDS,
            wait=wait,
            before_sleep=announce,
            sleep=time.sleep,
        )(request)
    except tenacity.RetryError:
        raise UserError(
            f"{server} limits the rate of requests (HTTP 429), and waiting would take "
            f"over {MAX_WAIT_SECONDS // 60} minutes. Run again later.{hint}"
        ) from None


def _asked_seconds(headers: Mapping[str, str]) -> int:
    # As in `"api";r=0;t=55`: no requests remain, and the window ends in 55 s.
    used_up = re.findall(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
    asked = [int(seconds) for seconds in used_up]
    after = headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        is_date = not after.isdigit()
        asked.append(
            int(parsedate_to_datetime(after).timestamp() - time.time() if is_date else after)
        )
    return max(asked, default=0)
