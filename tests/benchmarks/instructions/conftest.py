import functools

import pytest
from support.instructions import tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of a kind. Tests only read it."""
    return functools.cache(lambda kind: tiny_model(tmp_path_factory.mktemp(kind), kind))
