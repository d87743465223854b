import json
import shutil
from pathlib import Path

import pytest

from tests.release import surface

RELEASES = sorted(path for path in (Path(__file__).parent / "fixtures").iterdir() if path.is_dir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def recorded(request, tmp_path):
    """Works in a copy of one release's fixtures, and reads their JSON by name."""
    with surface.inside(shutil.copytree(request.param, tmp_path / "release")):
        yield lambda name: json.loads(Path(name).read_text())
