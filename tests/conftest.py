import os
from pathlib import Path

import pytest

from makelm.environment import limit_threads, silence_libraries

silence_libraries()
limit_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference results, which is not part of the project."""
    default = Path(__file__).parents[2] / "shared"
    folder = Path(os.environ.get("MAKELM_SHARED", default)).resolve()
    if not (folder / "data").is_dir():
        pytest.skip(f"no real data at {folder}; set MAKELM_SHARED")
    return folder
