import resource
import shutil
import signal
from contextlib import contextmanager

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def llama():
    """Shared: tests must not change it."""
    return tiny.build()


@pytest.fixture(scope="session")
def _sharded(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    llama.save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def sharded(_sharded, tmp_path):
    """The tiny Llama in three shards with an index, to do with as a test likes."""
    return shutil.copytree(_sharded, tmp_path / "source")


@pytest.fixture
def file_limit():
    """Has the system refuse writes past a size, part-way through a file, as a full disk does."""

    @contextmanager
    def limited(size):
        old, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, old[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, old)
            signal.signal(signal.SIGXFSZ, handler)

    return limited
