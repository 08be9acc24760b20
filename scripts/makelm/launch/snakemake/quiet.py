"""Keeps Snakemake from repeating what the user knows: the profile, and an explained failure."""

import logging
from typing import Any

_SUMMARY = "Exiting because a job execution failed"


def hide_profile_line() -> None:
    """It is printed before --quiet is read. One that names a workflow profile too is news."""
    from snakemake import cli

    def print_news(*texts: Any, **options: Any) -> None:
        if not (texts and str(texts[0]).startswith("Using profile ")):
            print(*texts, **options)

    vars(cli)["print"] = print_news


def hide_job_errors() -> None:
    """From the terminal. Snakemake's own log keeps them."""
    for handler in logging.getLogger("snakemake.logging").handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    is_exit_code = (
        getattr(record, "exception", "") == "RuleException" and "CalledProcessError" in text
    )
    return not (is_exit_code or text.startswith(_SUMMARY))
