"""The trackers, with their real clients. Every address is a server of the test's own."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys

import pytest
from support.loopback import FileServer
from support.otlp import Receiver
from support.studies import Project, tiny_bert
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from makelm.config.tracking import Tracking
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.store.execute import Executor
from makelm.training.progress import Progress
from makelm.training.tracking import relay

KEY = "0123456789abcdef" * 2 + "5ec2e7ed"
OTLP = dict.fromkeys(("traces", "metrics", "logs"), "otlp")


@pytest.fixture(autouse=True)
def wandb_server(monkeypatch, tmp_path, caplog):
    """Where W&B's client would turn. It knows no path."""
    caplog.set_level(logging.INFO, "makelm")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "OTEL_"))]:
        monkeypatch.delenv(name)
    with FileServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        relay.drain()


def train(project):
    plan = project.plan()
    executor = Executor(plan.store, tracking=plan.graph.study.tracking.model_dump(mode="json"))
    for step in list(plan.todo.values())[:-1]:
        executor.run(step)
    (path,) = project.workdir.glob("store/pretrain/*/history.jsonl")
    return list(map(json.loads, path.read_text().splitlines()))


def pretend(folder, tracking, *, history=(), points=2, outcome="finished"):
    """A run's events, without training."""
    tracking = Tracking.model_validate(tracking).model_dump(mode="json")
    context = StepContext("a/b", {}, folder, folder, workdir=folder, key="f00d", tracking=tracking)
    progress = Progress(context, list(history), active=True)
    for step in range(len(history) + 1, len(history) + points + 1):
        progress.record({"step": step, "seconds": step, "loss": 1 / step})
    logging.getLogger("makelm.training").warning("half way")
    progress.close(outcome)


def wandb_losses(run_folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run_folder.glob("*.wandb")
    content, position, rows = path.read_bytes(), 7, []
    while position < len(content):  # LevelDB's log format, within its first block.
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        items = Record.FromString(content[position + 7 : position + 7 + length]).history.item
        rows.append({item.key or item.nested_key[0]: item.value_json for item in items})
        position += 7 + length
    return [float(row["loss"]) for row in rows if "loss" in row]


def tensorboard_losses(folder):
    (run,) = (folder / "tracking" / "tensorboard").iterdir()
    return [(e.step, e.value) for e in EventAccumulator(str(run)).Reload().Scalars("loss")]


def holds_key(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if KEY.encode() in path.read_bytes()]


def test_all_three_get_the_curve_of_a_real_run_and_the_key_stays_secret(
    tmp_path, wandb_server, capfd
):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    keys = list(project.plan().todo)
    with Receiver() as receiver:
        project.study["tracking"] = {
            "tensorboard": True,
            "wandb": {"mode": "offline"},
            "opentelemetry": OTLP | {"endpoint": receiver.endpoints["grpc"]},
        }
        assert list(project.plan().todo) == keys
        history = train(project)
        relay.drain()
    losses = [point["loss"] for point in history if "loss" in point]
    steps, values = zip(*tensorboard_losses(project.workdir), strict=True)
    assert steps == (1, 2, 3, 4, 5, 6) and values == pytest.approx(losses)
    (run,) = project.workdir.glob("tracking/wandb/offline-run-*")
    assert wandb_losses(run) == losses
    assert not wandb_server.requests

    (span,) = receiver.spans()
    assert (span.name, span.status.code) == ("bert (pretrain_seed=0)", span.status.STATUS_CODE_OK)
    gauges = {metric.name: metric.gauge.data_points[-1].as_double for metric in receiver.metrics()}
    assert gauges["makelm.loss"] == losses[-1]
    assert gauges["makelm.validation_loss"] == history[-1]["validation_loss"]
    assert any("held-out loss" in line.body.string_value for line in receiver.logs())
    assert {line.span_id for line in receiver.logs()} == {span.span_id}
    assert not holds_key(tmp_path) and KEY not in "".join(capfd.readouterr())


def test_otlp_over_http_the_console_and_none(tmp_path, capfd):
    with Receiver() as receiver:
        where = {"endpoint": receiver.endpoints["http"], "protocol": "http"}
        for outcome in ("diverged", "paused"):
            settings = {"traces": "otlp", "logs": "console", **where}
            pretend(tmp_path, {"opentelemetry": settings}, outcome=outcome)
        relay.drain()
    diverged, paused = (span.status for span in receiver.spans())
    assert (diverged.code, paused.code) == (paused.STATUS_CODE_ERROR, paused.STATUS_CODE_OK)
    assert not receiver.metrics() and not receiver.logs()
    printed = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [record["body"] for record in printed].count("half way") == 2


def test_a_resumed_run_has_one_curve_in_tensorboard(tmp_path):
    pretend(tmp_path, {"tensorboard": True}, points=4, outcome="failed")
    pretend(tmp_path, {"tensorboard": True}, history=[{"step": 1, "seconds": 1, "loss": 9}])
    relay.drain()
    assert tensorboard_losses(tmp_path) == [(1, 9), (2, 0.5), (3, pytest.approx(1 / 3))]


def test_training_ends_though_a_tracker_is_frozen_dead_or_unanswered(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(relay, "_DRAIN_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        tracking = {"tensorboard": True, "opentelemetry": OTLP | {"endpoint": endpoint}}
        project = Project(tmp_path, pretrain={"bert": tiny_bert()}, tracking=tracking)
        project.workdir.mkdir()
        pretend(project.workdir, tracking)
        dead, frozen = (child._process for child in relay._children.values())
        dead.kill()
        frozen.send_signal(signal.SIGSTOP)
        pretend(project.workdir, tracking, points=3000)  # Far more than a pipe holds.
        assert train(project)[-1]["step"] == 6
        relay.drain()
    assert "a tracker didn't finish in time" in caplog.text
    assert frozen.poll() is not None


def test_what_wandb_refuses_is_kept_offline(tmp_path, wandb_server, capfd):
    wandb_server.faults += [401] * 100
    pretend(tmp_path, {"wandb": "study"})
    relay.drain()
    (run,) = tmp_path.glob("tracking/wandb/offline-run-*")
    assert wandb_losses(run) == [1, 0.5]
    said = "".join(capfd.readouterr())
    assert "wandb sync" in said and KEY not in said and not holds_key(tmp_path)
    assert {path for _, path, _ in wandb_server.requests} == {"/graphql"}


def test_with_nothing_configured_no_client_is_loaded_and_no_socket_opened(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: events.append(address))
    monkeypatch.setattr(relay, "_Child", events.append)
    for tracking in ({}, {"opentelemetry": {"traces": "none"}, "wandb": False}):
        train(
            Project(tmp_path / str(len(tracking)), pretrain={"b": tiny_bert()}, tracking=tracking)
        )
    assert not events
    clients = "{'wandb', 'tensorboard', 'opentelemetry'}"
    code = f"import sys, {relay.__name__}; assert not {clients} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("tracking", "message"),
    [
        ({"wandb": {"api_key": KEY}}, "Set WANDB_API_KEY instead"),
        ({"opentelemetry": OTLP | {"endpoint": f"https://me:{KEY}@host"}}, "holds no secret"),
        ({"opentelemetry": OTLP | {"endpoint": "collector:4317"}}, "write a URL"),
        ({"opentelemetry": True}, "set 'traces', 'metrics' or 'logs'"),
        ({"wandb": "offline"}, "is unclear here"),
    ],
)
def test_refusals_repeat_no_secret(tmp_path, tracking, message):
    with pytest.raises(UserError, match=message) as refusal:
        Project(tmp_path, pretrain={"bert": tiny_bert()}, tracking=tracking).plan()
    assert KEY not in str(refusal.value)
