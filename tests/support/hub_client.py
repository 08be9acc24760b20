"""One long-lived process in which the hub's clients see a `HubServer`: importing them is slow."""

import multiprocessing
import os
import pkgutil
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


def _set_environment(environment):
    os.environ.update(environment)


def _call(function, arguments, patches):
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(patch(name, value))
        return pkgutil.resolve_name(function)(*arguments)
