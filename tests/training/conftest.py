import pytest

from tests.training.runs import train_args, write_inputs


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
