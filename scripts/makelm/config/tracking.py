"""The `tracking` section. It enters no key."""

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from makelm.config.settings import InvalidSetting, OneOrMore, Settings

Exporter = Literal["otlp", "console", "none"]
SIGNALS = ("traces", "metrics", "logs")

# By tracker, which is also the name of its extra.
_MODULES = {
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
    "opentelemetry": ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
}
_VARIABLE_PREFIXES = {"wandb": "WANDB_", "opentelemetry": "OTEL_"}


class TensorBoard(Settings):
    shorthand = "folder"

    folder: str = "tracking/tensorboard"
    """Where the event files go. A relative path starts at the workdir."""


class WeightsAndBiases(Settings):
    shorthand = "project"

    project: str = Field("makelm", pattern=r"^[^/\\#?%:]{1,128}$")
    """The project that gets the runs."""
    entity: str | None = None
    """The team or user. By default the key's own."""
    group: str | None = None
    """A name that groups this study's runs."""
    tags: OneOrMore[str] = Field(default_factory=list)
    """Tags for every run."""
    mode: Literal["online", "offline"] = "online"
    """`online` needs `WANDB_API_KEY` in the environment. `offline` only writes files."""

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, value: Any) -> Any:
        for name in value if isinstance(value, dict) else ():
            if any(word in str(name).lower() for word in ("key", "secret", "token")):
                raise InvalidSetting(name, "a study holds no secret. Set WANDB_API_KEY instead")
        return value


class OpenTelemetry(Settings):
    traces: Exporter = "none"
    """Where spans go: one for each training run."""
    metrics: Exporter = "none"
    """Where the curves go, as gauges."""
    logs: Exporter = "none"
    """Where training's log lines go."""
    endpoint: str | None = None
    """The collector's URL, for `otlp`. By default `OTEL_EXPORTER_OTLP_ENDPOINT`, or localhost."""
    protocol: Literal["grpc", "http"] | None = None
    """By default `http` (protobuf) for an endpoint on port 4318, else
    `OTEL_EXPORTER_OTLP_PROTOCOL`, else `grpc`."""
    service_name: str = "makelm"
    """The `service.name` of all that is sent."""

    @field_validator("endpoint")
    @classmethod
    def _is_plain_url(cls, endpoint: str | None) -> str | None:
        if endpoint is not None:
            parts = urlsplit(endpoint)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("write a URL, such as http://localhost:4317")
            if parts.username or parts.password:
                raise ValueError("a study holds no secret. Set OTEL_EXPORTER_OTLP_HEADERS instead")
        return endpoint

    @model_validator(mode="after")
    def _says_what_to_send(self) -> Self:
        if not self.model_fields_set & set(SIGNALS):
            raise ValueError("set 'traces', 'metrics' or 'logs' to otlp or console")
        return self


class Tracking(Settings):
    """With nothing set, nothing is sent anywhere."""

    tensorboard: TensorBoard | None = None
    """`true`, a folder, or a group of settings."""
    wandb: WeightsAndBiases | None = None
    """Weights & Biases: `true`, a project, or a group of settings."""
    opentelemetry: OpenTelemetry | None = None
    """A group of settings."""

    @field_validator("*", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in ("yes", "no", "on", "off", "offline"):
            raise ValueError(f"'{value}' is unclear here. Write true, false or a group of settings")
        return {} if value is True else None if value is False else value


def active_trackers(tracking: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Of the section as a job carries it, the trackers that have something to send."""
    return {
        name: settings
        for name, settings in tracking.items()
        if settings and not all(settings.get(signal) == "none" for signal in SIGNALS)
    }


def tracker_variables(tracking: Mapping[str, Any], environment: Iterable[str]) -> list[str]:
    """The names of the environment's variables that the active trackers read."""
    active = active_trackers(tracking)
    prefixes = tuple(prefix for name, prefix in _VARIABLE_PREFIXES.items() if name in active)
    return sorted(name for name in environment if name.startswith(prefixes))


def missing_extras(tracking: Tracking) -> list[str]:
    return [
        name
        for name in active_trackers(tracking.model_dump())
        if not all(map(_is_installed, _MODULES[name]))
    ]


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False
