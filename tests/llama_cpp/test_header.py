"""The reader of GGUF headers, beside the `gguf` package and on damaged files."""

import contextlib
import http.server
import json
import os
import random
import re
import struct
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise.models.gguf.header import SkippedArray, read_header
from shardwise.spec.gguf import GGML_TYPES
from tests.llama_cpp.models import CONFIGS, DENSE

gguf = pytest.importorskip("gguf")


def parsed(data, chunk=7, size=None):
    chunks = (data[start : start + chunk] for start in range(0, len(data), chunk))
    return read_header(chunks, size or len(data), "the file")


def test_types_have_the_blocks_of_the_gguf_package():
    theirs = {kind.name.lower(): (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert {name: theirs[name] for name in GGML_TYPES} == GGML_TYPES


VALUES = st.one_of(
    st.integers(-(2**31), 2**31 - 1),
    st.booleans(),
    st.text(min_size=1),
    st.lists(st.integers(0, 99), min_size=1),
    st.lists(st.text(), min_size=1),
)
TENSORS = st.tuples(st.sampled_from(list(GGML_TYPES)), st.lists(st.integers(1, 3), min_size=1, max_size=4))


@given(st.dictionaries(st.text(min_size=1), VALUES, max_size=6), st.lists(TENSORS, max_size=5), st.integers(1, 300))
def test_what_the_gguf_package_writes_is_read_in_chunks_of_any_size(tmp_path_factory, keys, tensors, chunk):
    import numpy as np

    path = tmp_path_factory.getbasetemp() / "drawn.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for index, (kind, (*rows, blocks)) in enumerate(tensors):
        stored = gguf.GGMLQuantizationType[kind.upper()]
        data = np.zeros((*rows, blocks * gguf.GGML_QUANT_SIZES[stored][1]), np.uint8)
        writer.add_tensor(f"blk.{index}.t", data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    header = parsed(path.read_bytes(), chunk)

    for key, value in keys.items():
        is_list = isinstance(value, list)
        assert header.metadata[key] == (
            value if not is_list else SkippedArray(len(value)) if isinstance(value[0], str) else tuple(value)
        )
    theirs = [(index, each.n_elements, each.n_bytes) for index, each in enumerate(gguf.GGUFReader(path).tensors)]
    assert [(each.layer, each.weights, each.size_bytes) for each in header.tensors] == theirs
    assert header.missing_bytes == 0


DAMAGING = """
import random, resource, sys
from pathlib import Path
import shardwise
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
header, size, path = Path(sys.argv[1]).read_bytes(), int(sys.argv[2]), Path(sys.argv[3])
refused = 0
for seed in range(600):
    rng, data = random.Random(seed), bytearray(header)
    for _ in range(rng.choice((1, 1, 3))):
        at = rng.randrange(rng.choice((24, 900, len(data))))
        new = rng.choice((b"\\0" * 4, b"\\xff" * 8, b"\\x01", b"\\xff\\xff\\x0f", rng.randbytes(1)))
        data[at : at + len(new)] = new
    with path.open("wb") as file:
        file.write(data)
        file.truncate(rng.choice((size, size, 2**40, rng.randrange(len(data)))))
    try:
        assert shardwise.plan(path, on="4090,cpu:8GiB").prediction.weight_bytes > 0
    except shardwise.InputError as error:
        refused += bool(error.hint)
print(refused)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_a_damaged_file_is_answered_or_refused_within_a_cap_on_memory(weightless, tmp_path):
    file = tmp_path / "whole.gguf"
    data_bytes = sum(size for _, size in weightless.write(file, CONFIGS["linear attention"], tokens=5).values())
    size = file.stat().st_size
    os.truncate(file, size - data_bytes)
    done = subprocess.run(
        [sys.executable, "-c", DAMAGING, file, str(size), tmp_path / "m.gguf"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert 200 < int(done.stdout) < 600


def start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(words):
    return struct.pack("<Q", len(words)) + words


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (start(tensors=2**60), "tensors, and the limit is"),
        (start(keys=1) + struct.pack("<Q", 2**50), "runs past 64.0 MiB"),
        (start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "items in an array"),
        (start(keys=1) + text(b"general.architecture") + struct.pack("<I", 8) + text(b"clip"), "vision projector"),
        (start(keys=1) + text(b"general.type") + struct.pack("<I", 8) + text(b"adapter"), "an adapter"),
        (start(), "names no `general.architecture`"),
    ],
)
def test_a_file_that_is_no_model_is_refused_with_the_cause(cli, tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    result = cli("estimate", tmp_path / "m.gguf", "--on", "4090")

    assert result.status == 2 and message in result.err and "hint:" in result.err


@pytest.mark.parametrize("count", [63, 64, 65, 128, 1000])
@pytest.mark.parametrize("chunk", [7, 5000, 10**6])
def test_a_vocabulary_of_short_and_long_strings_is_skipped_to_its_end(count, chunk):
    rng = random.Random(count)
    sizes = [rng.choice((64, 256, 300)) if rng.random() < 0.005 else rng.randrange(64) for _ in range(count)]
    tokens = b"".join(text(bytes(rng.choices(b"\0\n\1a", k=size))) for size in sizes)
    data = (
        start(keys=2) + text(b"t") + struct.pack("<IIQ", 9, 8, count) + tokens + text(b"k") + struct.pack("<II", 4, 5)
    )

    assert parsed(data, chunk).metadata == {"t": SkippedArray(count), "k": 5}


@pytest.mark.parametrize(("spelt", "quant"), [("fp16", "f16"), ("Q4_K", "q4_k_m"), ("MXFP4", "mxfp4_moe")])
def test_a_file_is_found_under_another_spelling_of_its_quant(dense_file, cli, tmp_path, spelt, quant):
    for name in (spelt, "Q2_K"):
        (tmp_path / f"m-{name}.gguf").symlink_to(dense_file)
    command = cli("plan", tmp_path, "--quantize", quant, "--on", "4090", "--json").json["command"]

    assert command[2] == str(tmp_path / f"m-{spelt}.gguf")


def test_on_any_is_about_a_file_that_the_folder_has(dense_file, cli, tmp_path):
    for name in ("Q8_0", "Q6_K"):
        (tmp_path / f"m-{name}.gguf").symlink_to(dense_file)
    _, file = cli("estimate", tmp_path, "--on", "any", "--json").json["source"]

    assert file in map(str, tmp_path.glob("*.gguf"))


def test_a_type_that_is_newer_than_ours_is_sized_by_its_room():
    entries = [text(name) + struct.pack("<IQIQ", 1, 64, kind, at) for name, kind, at in ((b"a", 77, 0), (b"b", 0, 96))]
    assert [tensor.size_bytes for tensor in parsed(start(2) + b"".join(entries), size=10_000).tensors] == [96, 256]


def test_an_unfinished_download_is_answered_with_a_warning(dense_file, cli, tmp_path):
    (blob := tmp_path / "sha256-0123").write_bytes(dense_file.read_bytes()[:100_000])
    whole, cut = (cli("estimate", file, "--on", "4090", "--json").json for file in (dense_file, blob))

    assert cut["devices"] == whole["devices"]
    assert (whole["warnings"], [note["code"] for note in cut["notes"] if note["level"] == "warning"]) == (
        [],
        ["incomplete-file"],
    )


@contextlib.contextmanager
def hub(folder):
    """Serve a folder as the repository `owner/name-GGUF`, and count the bytes of files that are sent."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if found := re.fullmatch(r"/owner/name-GGUF/resolve/main/(.*)", self.path):
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                with (folder / found[1]).open("rb") as file:
                    file.seek(first)
                    status, body = 206, file.read(last + 1 - first)
                sent.append(len(body))
            else:
                files = [{"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()]
                status, body = 200, json.dumps({"id": "owner/name-GGUF", "siblings": files}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", sent
        server.shutdown()


def test_a_model_on_the_hub_costs_only_its_header(weightless, cli, tmp_path):
    weightless.write(tmp_path / "name-F16.gguf", DENSE, tokens=120_000)
    weightless.write(tmp_path / "name-UD-Q4_K_XL.gguf", DENSE | {"intermediate_size": 256})
    (tmp_path / "mmproj-F16.gguf").write_bytes(random.Random(0).randbytes(99))

    with hub(tmp_path) as (address, sent):

        def ask(name):
            environment = os.environ | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
            command = [sys.executable, "-m", "shardwise", "plan", name, "--on", "4090", "--json"]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        named = json.loads(ask("owner/name-GGUF:f16").stdout)
        assert sum(sent) == 8 * 2**20
        ladder = json.loads(ask("hf.co/owner/name-GGUF").stdout)["prediction"]["ladder"]
        assert "F16, UD-Q4_K_XL" in ask("owner/name-GGUF:Q9_Z").stderr

    local = cli("estimate", tmp_path / "name-F16.gguf", "--on", "4090", "--json").json
    assert named["prediction"]["devices"] == local["devices"]
    assert named["command"][:6] == ["llama-server", "-hf", "owner/name-GGUF", "-hff", "name-F16.gguf", "--no-mmproj"]
    assert [rung["quantize"] for rung in ladder] == ["f16", "ud-q4_k_xl"]
