import pytest


@pytest.fixture(scope="session")
def weightless():
    for package in ("gguf", "transformers"):
        pytest.importorskip(package)
    from tests.llama_cpp import weightless

    return weightless


@pytest.fixture(scope="session")
def dense_file(weightless, tmp_path_factory):
    from tests.llama_cpp.models import DENSE

    path = tmp_path_factory.mktemp("gguf") / "dense.gguf"
    weightless.write(path, DENSE)
    return path
