import pytest
import torch

from tests.training.runs import train_args, write_inputs


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The same sums in every process, and no threads that spin against each other on a busy machine."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def train(cli, inputs):
    """Runs `shardwise train --json` on the tiny Llama, and insists on the exit status."""

    def run(out, flags, *more, status=0, **names):
        result = cli(*train_args(inputs, out, flags, **names), *more, "--json")
        assert result.status == status, result.err
        return result

    return run
