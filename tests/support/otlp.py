"""An OTLP receiver on loopback, from the protocol's own service definitions: gRPC and HTTP."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2_grpc as logs_grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_grpc
from support.loopback import FileServer

_SERVICES = {
    "traces": (
        traces.ExportTraceServiceRequest,
        traces.ExportTraceServiceResponse,
        traces_grpc.add_TraceServiceServicer_to_server,
    ),
    "metrics": (
        metrics.ExportMetricsServiceRequest,
        metrics.ExportMetricsServiceResponse,
        metrics_grpc.add_MetricsServiceServicer_to_server,
    ),
    "logs": (
        logs.ExportLogsServiceRequest,
        logs.ExportLogsServiceResponse,
        logs_grpc.add_LogsServiceServicer_to_server,
    ),
}


class _Service:
    def __init__(self, received, response):
        self._received, self._response = received, response

    def Export(self, request, context):
        self._received.append(request)
        return self._response()


class Receiver(FileServer):
    """`endpoints` has a URL for each protocol."""

    def __enter__(self):
        super().__enter__()
        self._received = {signal: [] for signal in _SERVICES}
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        for signal, (_, response, add) in _SERVICES.items():
            add(_Service(self._received[signal], response), self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self.endpoints = {"grpc": f"http://127.0.0.1:{port}", "http": self.url}
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        super().__exit__()

    def answer(self, path, query, body):
        signal = path.removeprefix("/v1/")
        self._received[signal].append(_SERVICES[signal][0].FromString(body))
        return 200, {"Content-Type": "application/x-protobuf"}, b""

    def spans(self):
        return self._items("traces", "spans", "spans")

    def metrics(self):
        return self._items("metrics", "metrics", "metrics")

    def logs(self):
        return self._items("logs", "logs", "log_records")

    def _items(self, signal, group, field):
        return [
            item
            for request in self._received[signal]
            for resource in getattr(request, f"resource_{group}")
            for scope in getattr(resource, f"scope_{group}")
            for item in getattr(scope, field)
        ]
