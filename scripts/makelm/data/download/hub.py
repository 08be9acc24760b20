"""What all downloads from the Hugging Face hub share: pinned commits, waits and plain errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from huggingface_hub import HfApi, constants, errors, set_client_factory
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from huggingface_hub.utils._http import hf_request_event_hook

from makelm.data.download.rate_limits import outwait_rate_limit
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.store.lock_file import pinned, source_name


def pinned_commit(context: StepContext, repo_type: str) -> str:
    """The commit that the step's `repo` and `revision` mean in this workdir."""
    repo, revision = context.settings["repo"], context.settings.get("revision")

    def resolve() -> str:
        with hub_errors(repo_type, repo, revision):
            return str(HfApi().repo_info(repo, repo_type=repo_type, revision=revision).sha)

    return pinned(context.workdir, source_name(repo_type, repo, revision), resolve)


@contextmanager
def hub_errors(repo_type: str, repo: str, revision: str | None) -> Iterator[None]:
    """Around every use of the hub: waits out rate limits, and gives errors a hint."""
    _wait_out_rate_limits()
    what = f"the {repo_type} '{repo}'"
    try:
        yield
    except errors.GatedRepoError:
        raise UserError(
            f"{what} is gated. Accept its terms on its page at {constants.ENDPOINT}, "
            "then set HF_TOKEN or run 'hf auth login'."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{what} is not at {constants.ENDPOINT}. Check the spelling (namespace/name); "
            "for a private one, set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{what} has no revision '{revision}'. Name a branch, tag or commit that it has; "
            "if makelm.lock pins this one, remove its line there."
        ) from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"{constants.ENDPOINT} answered HTTP {error.response.status_code} for {what}. "
            "Check its name and HF_TOKEN, or try again later."
        ) from None
    except (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError) as error:
        raise HubUnreachable(
            f"{what} can't be fetched from {constants.ENDPOINT} ({error}). Check the network, "
            "HF_ENDPOINT and HF_HUB_OFFLINE and run again, or name a local folder instead."
        ) from None


class HubUnreachable(UserError):
    """The hub gave no answer at all."""


class _WaitingClient(httpx.Client):
    """The library itself waits only in some of its calls, and only five times."""

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        hint = "" if "Authorization" in request.headers else "Set HF_TOKEN for a higher limit."
        send = partial(super().send, request, **options)
        return outwait_rate_limit(send, constants.ENDPOINT, hint)


@cache
def _wait_out_rate_limits() -> None:
    """For the whole process, so also for `datasets` and for a metric's own code."""
    # The options are those of the library's own client. The hook enforces HF_HUB_OFFLINE.
    hooks = {"request": [hf_request_event_hook]}
    set_client_factory(
        lambda: _WaitingClient(event_hooks=hooks, follow_redirects=True, timeout=None)
    )
