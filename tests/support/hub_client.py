"""One long-lived process in which the hub's clients see a `HubServer`: importing them is slow."""

import multiprocessing
import os
import pkgutil
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def client_process(environment):
    """Yields `call("module:function", *arguments, patches={"module.NAME": value})`."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _set_environment, (environment,)) as pool:

        def call(function, *arguments, patches=None):
            return pool.submit(_call, function, arguments, patches or {}).result()

        yield call


def observed(function, *arguments):
    """For `call`: gives the threads that fetched file ranges, and the seconds of each wait."""
    from huggingface_hub.hf_file_system import HfFileSystemFile

    threads, waits, fetch = set(), [], HfFileSystemFile._fetch_range

    def fetch_range(*arguments):
        threads.add(threading.current_thread().name)
        return fetch(*arguments)

    with (
        patch.object(HfFileSystemFile, "_fetch_range", fetch_range),
        patch("time.sleep", waits.append),
    ):
        pkgutil.resolve_name(function)(*arguments)
    return threads, waits


def execute(store, step):
    """For `call`: runs a planned step."""
    from makelm.store.execute import Executor

    Executor(store).run(step)


def _set_environment(environment):
    os.environ.update(environment)


def _call(function, arguments, patches):
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        return pkgutil.resolve_name(function)(*arguments)
