"""Streamed experts, against the resident model and against the system's own count of the bytes that were read."""

import json
import os
import random
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise
from shardwise.cost.memory.inference import shape_pieces
from shardwise.cost.memory.offload import streamed_expert_bytes
from shardwise.inference import loading
from shardwise.inference.experts.reader import ExpertReader
from shardwise.inference.offload import streamer
from shardwise.inference.offload.files import WeightFile
from shardwise.modeling import compat
from shardwise.modeling.blocks import weight_pieces
from shardwise.models.read import read_model
from shardwise.spec.errors import InputError, RunError
from shardwise.spec.shape import Experts
from tests.inference.folders import PROMPT, SHORT, logits_of, reference, save, squeezed
from tests.inference.test_devices import LateLink
from tests.parallel.reference import VOCAB
from tests.parallel.test_families import CONFIGS
from tests.tiny import TINY_LLAMA, model_class, write_config

COUNT, ACTIVE, BLOCKS = 32, 2, 3
MIXTURE = TINY_LLAMA | {
    "model_type": "mixtral",
    "num_local_experts": COUNT,
    "num_experts_per_tok": ACTIVE,
    "num_hidden_layers": BLOCKS,
}
EXPERT_BYTES = 3 * 64 * 128 * 4
counts_reads = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("mixture"), MIXTURE, max_shard_size="2MB")


def bytes_read(action):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    with torch.no_grad():
        action()
    return so_far() - before


def picks_of(model):
    """A list that gets each (block, expert) that a router picks, once for each pass."""
    picks = []
    for index, layer in enumerate(model.model.layers):
        layer.mlp.experts.register_forward_pre_hook(
            lambda _, args, index=index: picks.extend((index, expert) for expert in args[1].unique().tolist())
        )
    return picks


def is_streamed(model):
    return type(model.model.layers[0].mlp.experts.down_proj).__name__ == "ExpertsTensor"


@pytest.mark.parametrize(
    "name", [name for name, config in CONFIGS.items() if any("expert" in key for key in str(config).split())]
)
def test_every_family_with_experts_gives_the_resident_logits(name, tmp_path, monkeypatch):
    shape = read_model(write_config(tmp_path, CONFIGS[name])).shape
    mixtures = [block.mlp for block in shape.blocks if isinstance(block.mlp, Experts)]
    if not any(each.active < each.count for each in mixtures):
        pytest.skip("every token takes all experts, if there are any")
    save(tmp_path, CONFIGS[name])
    plan = shardwise.plan(tmp_path, SHORT, "cpu,disk").plan
    pieces = shape_pieces(shape, plan.workload, "cpu", batch=1, prefill_chunk=0)
    parted = {piece.modules[0]: "cpu" for piece in pieces if piece.experts}
    plan = plan.replace(device_map={"": "cpu"} | dict.fromkeys(parted, "disk"), dense_map=parted)
    real = loading._target
    monkeypatch.setattr(loading, "_target", lambda *args: real(*args)._replace(cached_experts={"cpu": 2}))
    monkeypatch.setattr("shardwise.inference.experts.tensor.ExpertsTensor.load", None)  # no stack is read whole
    model, _ = shardwise.load(tmp_path, plan=plan)
    plain = model_class(CONFIGS[name]).from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation=model.config._attn_implementation
    )
    assert len(parted) == len(mixtures)
    assert [piece.experts for piece in weight_pieces(plain)] == [piece.experts for piece in pieces]
    assert torch.equal(logits_of(model, PROMPT % VOCAB), logits_of(plain, PROMPT % VOCAB))


@pytest.mark.parametrize(
    ("reading", "dtype", "implementation"),
    [
        ("direct", "float32", "grouped_mm"),
        ("buffered", "bfloat16", "grouped_mm"),
        ("direct", "bfloat16", "batched_mm"),
        ("buffered", "float32", "eager"),
    ],
)
def test_logits_are_equal_however_experts_are_read_and_run(
    reading, dtype, implementation, folder, monkeypatch, tmp_path
):
    monkeypatch.setenv("SHARDWISE_READ", reading)
    monkeypatch.setenv("SHARDWISE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("shardwise.inference.experts.tensor.ExpertsTensor.load", None)
    options = {"dtype": dtype, "experts_implementation": implementation}
    model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.2), **options)
    assert is_streamed(model)
    prompts = torch.cat([PROMPT, PROMPT.flip(1)])
    with torch.inference_mode():
        assert torch.equal(logits_of(model, prompts), logits_of(reference(folder, **options), prompts))
    assert not (tmp_path / "home").exists(), "the experts are read where they lie"


def test_a_stack_is_an_ordinary_weight_from_outside(folder):
    model, plain = shardwise.load(folder, SHORT, squeezed(folder, 0.2))[0], reference(folder)
    assert all(torch.equal(tensor, plain.state_dict()[name]) for name, tensor in model.state_dict().items())
    ours, theirs = (each.model.layers[1].mlp.experts.gate_up_proj for each in (model, plain))
    index, rows = torch.tensor([[3, -1], [3, 0]]), torch.randn(5, 64)
    ends = torch.tensor([0, 2, 2] + [5] * (COUNT - 3), dtype=torch.int32)
    for use in (
        lambda stack: stack[index],
        lambda stack: stack[-2],
        lambda stack: stack[1:3],
        lambda stack: stack.transpose(1, 2).data[5],
        lambda stack: stack.transpose(1, 2)[4],
        lambda stack: stack.transpose(0, 1) + 0,
        lambda stack: stack.to(torch.bfloat16).transpose(-2, -1) + 0,
        lambda stack: stack.to(torch.bfloat16).to(torch.float32)[7],
        lambda stack: compat.grouped_products()[1](rows, stack.transpose(-2, -1), offs=ends),
    ):
        assert torch.equal(use(ours), use(theirs))
    with pytest.raises(IndexError, match="32 experts"):
        ours[COUNT]
    with pytest.raises(InputError, match="cannot be changed"), torch.no_grad():
        ours[3] = 0


@counts_reads
@pytest.mark.parametrize("share", [0.13, 0.5])
def test_passes_read_no_expert_twice_and_as_much_as_predicted(share, folder):
    settings = shardwise.Settings(seq=48, new_tokens=4, prefill_chunk=0)
    plan = shardwise.plan(folder, settings, squeezed(folder, share)).plan
    assert set(plan.dense_map.values()) == {"cpu"}, "dense weights are held first"
    model, _ = shardwise.load(folder, plan=plan)
    picks, tokens = picks_of(model), torch.randperm(256, generator=torch.Generator().manual_seed(0))[None]
    model(tokens[:, :1])  # for what is imported on first use
    picks.clear()
    assert bytes_read(lambda: model(tokens[:, :48])) <= 1.01 * len(picks) * EXPERT_BYTES
    each = [bytes_read(lambda token=token: model(token[None, None])) for token in tokens[0, 48:148]]
    assert max(each) <= 1.01 * BLOCKS * ACTIVE * EXPERT_BYTES
    pieces = shape_pieces(read_model(folder).shape, plan.workload, "cpu", batch=1, prefill_chunk=0)
    predicted = streamed_expert_bytes(pieces, plan.weight_map, plan.cluster, 1).from_disk
    assert 0.8 * predicted <= sum(each) / len(each) <= 1.05 * predicted  # no router is quite even


@counts_reads
def test_favourites_outlast_a_stream_of_other_experts(folder):
    model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.25))
    stack, draw = model.model.layers[2].mlp.experts.down_proj, random.Random(0)
    favourites = torch.tensor([29, 30, 31])
    assert bytes_read(lambda: stack[favourites]) > EXPERT_BYTES / 2
    for _ in range(10):
        stack[favourites]
    for layer in model.model.layers:  # more than the cache holds, so that keeping the latest would lose them
        for expert in draw.sample(range(29), 29):
            layer.mlp.experts.down_proj[expert]
    assert bytes_read(lambda: stack[favourites]) < EXPERT_BYTES / 10


@counts_reads
def test_dense_weights_stream_too_where_they_must(folder):
    least = shardwise.Hardware(on="cpu:1KB,disk", reserve=0)
    budget = shardwise.plan(folder, SHORT, least).prediction.devices[0].peak_bytes
    plan = shardwise.plan(folder, SHORT, least.replace(on=f"cpu:{budget},disk")).plan
    assert "disk" in plan.dense_map.values() and budget < COUNT * EXPERT_BYTES / 4
    assert torch.equal(logits_of(shardwise.load(folder, plan=plan)[0]), logits_of(reference(folder)))


@pytest.mark.parametrize(
    ("on", "place"), [("gpu:2MB,cpu", "cpu"), ("gpu:2MB,cpu:2MB,disk", "disk"), ("gpu:600KB,disk", "disk")]
)
def test_experts_reach_a_gpu_before_they_are_used(on, place, folder, monkeypatch):
    """The GPU is a CPU whose copies land as late as the events allow."""
    plan = shardwise.plan(folder, SHORT.replace(precision="fp32"), shardwise.Hardware(on=on, reserve=0))
    job = shardwise.spec.plan.PreparedRun(model=read_model(folder), plan=plan.plan, prediction=plan.prediction)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        target = loading._target(job, plan.plan)._replace(devices={0: torch.device("cpu")})
    monkeypatch.setattr(loading, "_target", lambda *_: target)
    monkeypatch.setattr(streamer, "Link", LateLink)
    assert set(target.experts.values()) == {place}
    loaded = loading.load_model(job, folder, {}, quiet=True)
    torch.testing.assert_close(logits_of(loaded.model), logits_of(reference(folder)), rtol=0, atol=1e-5)
    if "cpu" in on:
        assert loaded.ram_bytes() <= plan.prediction.devices[1].peak_bytes


def test_a_failed_read_leaves_no_wrong_expert_behind(folder, monkeypatch):
    model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.3))

    def fail(self, part, out, dtype):
        torch.frombuffer(out, dtype=dtype).fill_(torch.nan)
        raise RunError("the disk failed")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="disk failed"):
        patch.setattr(ExpertReader, "_read", fail)
        logits_of(model)
    assert torch.equal(logits_of(model), logits_of(reference(folder)))


def test_a_file_that_is_rewritten_is_an_error(tmp_path):
    model, _ = shardwise.load(save(tmp_path, MIXTURE), SHORT, squeezed(tmp_path, 0.2))
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(RunError, match="changed while"):
        logits_of(model)


def test_reads_go_past_a_page_cache_that_keeps_nothing(tmp_path):
    folder = save(tmp_path, MIXTURE)
    plan = shardwise.plan(folder, SHORT, squeezed(folder, 0.1))
    job = shardwise.spec.plan.PreparedRun(model=read_model(folder), plan=plan.plan, prediction=plan.prediction)
    loaded = loading.load_model(job, folder, {}, quiet=True)
    expected = [logits_of(loaded.model) for _ in range(2)][-1]
    assert loaded.streamer.reading == "buffered"
    with (folder / "model.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if WeightFile(folder / "model.safetensors").is_cached(0):
        pytest.skip("this file system has no page cache to drop")
    assert torch.equal(logits_of(loaded.model), expected)
    assert loaded.streamer.reading == "direct"


def test_experts_stored_as_one_tensor_at_an_odd_place(folder, tmp_path):
    plain = reference(folder)
    plain.config.save_pretrained(tmp_path)
    save_file(plain.state_dict(), tmp_path / "model.safetensors", {"format": "pt", "note": "x" * 8})
    assert any(name.endswith("gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    model, _ = shardwise.load(tmp_path, SHORT, squeezed(tmp_path, 0.2))
    assert is_streamed(model) and torch.equal(logits_of(model), logits_of(reference(tmp_path)))


def test_plans_without_streamed_experts_stream_whole_blocks(folder, tmp_path, cli):
    """Those are the plans of the `transformers` stack, and those that earlier releases stored."""
    on = squeezed(folder, 0.9)
    stock = shardwise.plan(folder, SHORT.replace(stack="transformers"), on).plan
    assert not stock.dense_map and "disk" in stock.device_map.values()
    flags = ("--task", "generate", "--seq", 8, "--new-tokens", 4, "--on", on.on, "--reserve", 0, "--stack", "shardwise")
    file = tmp_path / "plan.json"
    assert "--stack transformers" in cli("plan", folder, *flags, "-o", file, "--export", tmp_path / "exported").err
    stored = json.loads(file.read_text())
    assert is_streamed(shardwise.load(folder, plan=file)[0])
    file.write_text(json.dumps(stored | {"workload": stored["workload"] | {"stack": "transformers"}}))
    with pytest.raises(InputError, match="transformers stack cannot"):
        shardwise.load(folder, plan=file)
    del stored["dense_map"]
    file.write_text(json.dumps(stored | {"device_map": stock.device_map}))
    model, _ = shardwise.load(folder, plan=file)
    assert not is_streamed(model) and torch.equal(logits_of(model), logits_of(reference(folder)))


def test_generate_and_measure_hold_what_was_predicted(folder):
    on = squeezed(folder, 0.4)
    done = shardwise.generate(folder, PROMPT, shardwise.Settings(new_tokens=4), on)
    ram = done.prediction.devices[0]
    assert done.reading and ram.cached_experts > COUNT and 0 <= ram.spare_bytes < 1.1 * EXPERT_BYTES
    settings = SHORT.replace(task="generate", stack="shardwise")
    measured = shardwise.measure(folder, settings, on)
    assert measured.runs[0].peak_bytes[0] == pytest.approx(measured.prediction.peak_bytes, rel=0.02)
    traced = shardwise.estimate(folder, settings, on, trace=True)
    assert traced.placement == measured.prediction.placement
