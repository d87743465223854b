"""Reading and writing files, against torch's and safetensors' own readers and writers."""

import zipfile
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError
from shardwise.checkpoint import tensors
from shardwise.checkpoint.formats.safetensors import read_safetensors, write_safetensors
from shardwise.checkpoint.formats.torch_save import read_torch_file, write_torch_file
from shardwise.modeling.names import clean_name
from tests.checkpoint.samples import cut, same_state

GRID = torch.arange(5 * 6 * 7, dtype=torch.float32).view(5, 6, 7)
ODD = {
    "scalar": torch.tensor(3.5),
    "empty": torch.zeros(0, 4),
    "mask": torch.tensor([True, False, True]),
    "half": GRID.bfloat16(),
    "ids": torch.arange(3),
}
VIEWS = {
    "whole": GRID,
    "permuted": GRID.permute(2, 0, 1),
    "inner": GRID[1:4, ::2, 2:],
    "spread": GRID[:1].expand(3, 6, 7),
}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensors")
    torch.save(VIEWS, folder / "views.pt")
    safetensors.torch.save_file(ODD, folder / "odd.safetensors")
    return folder


@given(st.data(), st.sampled_from(sorted(VIEWS)), st.sampled_from([8, 40, 200, 2**20]))
def test_any_region_reads_as_torch_slices_it(scratch, data, name, buffer_bytes):
    stored, expected = read_torch_file(scratch / "views.pt")[name], VIEWS[name]
    ends = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in expected.shape]
    region = tuple(slice(*pair) for pair in ends)
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    with mock.patch.object(tensors, "BUFFER_BYTES", buffer_bytes):
        assert torch.equal(stored.read(region, dtype), expected[region].to(dtype))
        parts = [part.flatten().clone() for part in stored.parts()]
    assert torch.equal(torch.cat(parts), expected.flatten())
    assert max(part.nbytes for part in parts) <= buffer_bytes


def test_both_writers_are_read_by_the_real_readers(scratch, tmp_path):
    stored = read_safetensors(scratch / "odd.safetensors") | read_torch_file(scratch / "views.pt")
    write_safetensors(tmp_path / "out.safetensors", stored)
    assert same_state(safetensors.torch.load_file(tmp_path / "out.safetensors"), ODD | VIEWS)
    write_torch_file(tmp_path / "out.pt", {"state": stored, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]})
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
        assert same_state(loaded["state"], ODD | VIEWS)
        assert loaded["groups"] == [{"lr": 0.1, "betas": (0.9, 0.99)}]
    again = read_torch_file(tmp_path / "out.pt")["state"]
    assert again["half"].location.offset % 64 == 0
    assert same_state({name: one.read() for name, one in again.items()}, ODD | VIEWS)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_packed_again_by_another_tool_reads_the_same(scratch, tmp_path, compression):
    torch.save(ODD, tmp_path / "first.pt")
    with zipfile.ZipFile(tmp_path / "first.pt") as old, zipfile.ZipFile(tmp_path / "new.pt", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert same_state({name: one.read() for name, one in read_torch_file(tmp_path / "new.pt").items()}, ODD)


@given(st.data())
def test_a_damaged_header_is_refused_by_name_or_reads_as_the_library_reads_it(scratch, data):
    content = bytearray((scratch / "odd.safetensors").read_bytes())
    content[data.draw(st.integers(0, 8 + int.from_bytes(content[:8], "little") - 1))] = data.draw(st.integers(0, 255))
    path = scratch / "changed.safetensors"
    path.write_bytes(content)
    try:
        stored = read_safetensors(path)
    except InputError as error:
        assert path.name in error.message
    else:
        assert same_state({name: one.read() for name, one in stored.items()}, safetensors.torch.load(bytes(content)))


def test_a_file_cut_after_opening_is_an_error(tmp_path):
    safetensors.torch.save_file({"grid": GRID}, tmp_path / "grid.safetensors")
    stored = read_safetensors(tmp_path / "grid.safetensors")["grid"]
    cut(tmp_path / "grid.safetensors")
    with pytest.raises(InputError, match=r"grid\.safetensors is cut short"):
        stored.read()


@given(st.lists(st.sampled_from(["submodule", "module_a", "_orig_model", "0", "layers"])), st.data())
def test_only_whole_wrapper_segments_go(path, data):
    wrappers = st.lists(st.sampled_from(["module", "_orig_mod"]), max_size=2)
    wrapped = [part for segment in [*path, "weight"] for part in (*data.draw(wrappers), segment)]
    assert clean_name(".".join(wrapped)) == ".".join([*path, "weight"])


@pytest.mark.gpu
def test_regions_read_straight_to_a_gpu(scratch):
    out = torch.empty(2, 3, 7, dtype=torch.float16, device="cuda")
    read_torch_file(scratch / "views.pt")["whole"].read_into(out, (1, 2))
    assert torch.equal(out.cpu(), GRID[1:3, 2:5].half())
