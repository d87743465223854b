import json

import pytest
import yaml


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves a job file in the working folder, and returns its name: `save({"base_model": ...}, "job.yml")`."""
    monkeypatch.chdir(tmp_path)

    def write(values, name="job.yml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        dump = json.dumps if path.suffix == ".json" else yaml.safe_dump
        path.write_bytes(values if isinstance(values, bytes) else dump(values).encode())
        return name

    return write
