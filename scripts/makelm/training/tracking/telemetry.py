"""OpenTelemetry: a span for each run, its curves as gauges, and its log lines."""

import importlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor, ConsoleLogRecordExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import StatusCode, set_span_in_context

from makelm.training.tracking.tracker import FAILURES, Point, TrackedRun, Tracker
from makelm.version import __version__

_TIMEOUT_SECONDS = 3
_METRIC_INTERVAL_MILLISECONDS = 5000
_HTTP_PORT = 4318
_EXPORTERS = {
    "traces": (ConsoleSpanExporter, "trace_exporter", "OTLPSpanExporter"),
    "metrics": (ConsoleMetricExporter, "metric_exporter", "OTLPMetricExporter"),
    "logs": (ConsoleLogRecordExporter, "log_exporter", "OTLPLogExporter"),
}
_SEVERITIES = {"WARNING": "WARN", "CRITICAL": "FATAL"}


class Telemetry(Tracker):
    def __init__(self, settings: dict[str, Any], workdir: Path) -> None:
        resource = Resource.create(
            {"service.name": settings["service_name"], "service.version": __version__}
        )
        traces, logs, readers = TracerProvider(resource=resource), LoggerProvider(resource), []
        if exporter := _exporter(settings, "traces"):
            traces.add_span_processor(BatchSpanProcessor(exporter))
        if exporter := _exporter(settings, "logs"):
            logs.add_log_record_processor(BatchLogRecordProcessor(exporter))
        if exporter := _exporter(settings, "metrics"):
            readers.append(PeriodicExportingMetricReader(exporter, _METRIC_INTERVAL_MILLISECONDS))
        metrics = MeterProvider(readers, resource)
        self._providers = (traces, metrics, logs)
        self._tracer, self._logger = traces.get_tracer("makelm"), logs.get_logger("makelm")
        self._meter = metrics.get_meter("makelm")
        self._gauges: dict[str, Any] = {}

    def start(self, run: TrackedRun) -> None:
        self._labels = {"makelm.name": run.name, "makelm.key": run.key}
        settings = {
            f"makelm.settings.{name}": value
            for name, value in run.settings.items()
            if isinstance(value, str | int | float)
        }
        self._span = self._tracer.start_span(
            run.name, attributes=self._labels | settings, start_time=_nanoseconds(run.time)
        )

    def record(self, point: Point, time: float) -> None:
        for name, value in point.items():
            if name not in self._gauges:
                self._gauges[name] = self._meter.create_gauge(f"makelm.{name}")
            self._gauges[name].set(value, self._labels)
            self._span.set_attribute(f"makelm.{name}", value)

    def log(self, level: str, text: str, time: float) -> None:
        self._logger.emit(
            timestamp=_nanoseconds(time),
            context=set_span_in_context(self._span),
            severity_number=SeverityNumber[_SEVERITIES.get(level, level)],
            severity_text=level,
            body=text,
            attributes=self._labels,
        )

    def finish(self, outcome: str, time: float) -> None:
        self._span.set_attribute("makelm.outcome", outcome)
        self._span.set_status(StatusCode.ERROR if outcome in FAILURES else StatusCode.OK)
        self._span.end(_nanoseconds(time))

    def shut_down(self) -> None:
        for provider in self._providers:
            provider.shutdown()


def _exporter(settings: dict[str, Any], signal: str) -> Any:
    console, module, name = _EXPORTERS[signal]
    if settings[signal] != "otlp":
        return console(formatter=_as_line) if settings[signal] == "console" else None
    endpoint, protocol = settings["endpoint"], _protocol(settings)
    if endpoint and protocol == "http":
        endpoint = f"{endpoint.rstrip('/')}/v1/{signal}"
    exporters = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.{module}")
    timeout = None if "OTEL_EXPORTER_OTLP_TIMEOUT" in os.environ else _TIMEOUT_SECONDS
    return getattr(exporters, name)(endpoint=endpoint, timeout=timeout)


def _as_line(record: Any) -> str:
    # Indented, one export of the gauges would take hundreds of lines of the job's log.
    return f"{record.to_json(indent=None)}\n"


def _protocol(settings: dict[str, Any]) -> str:
    if settings["protocol"]:
        return str(settings["protocol"])
    endpoint = settings["endpoint"] or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT", "")
    named = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "")
    return "http" if urlsplit(endpoint).port == _HTTP_PORT or named.startswith("http") else "grpc"


def _nanoseconds(time: float) -> int:
    return round(time * 1e9)
