import gc
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("KERAS_ADAPTIVE_CACHE_DIR", "")  # Tests leave the user's cache unchanged.
# The test processes share the cores, and the idle threads of a pool wait by spinning.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
    os.environ.setdefault(name, "1")


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would scan them repeatedly."""
    gc.freeze()


def pytest_sessionfinish():
    """Let extension modules release their objects at exit."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def fashion_mnist():
    """The IDX directory of Debian's dataset-fashion-mnist."""
    directory = Path("/usr/share/datasets/fashion-mnist")
    if not directory.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    return directory
