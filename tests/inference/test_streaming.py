"""A streamed model against the same model under plain `from_pretrained`."""

import errno
import os
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise.inference import loading
from shardwise.inference.offload import disk, lazy_tensor
from shardwise.inference.offload.prefetch import Ring, Unit
from shardwise.spec.errors import DoesNotFitError, InputError, RunError
from tests.inference.folders import FAMILIES, PROMPT, SHORT, logits_of, reference, save, squeezed, streams
from tests.tiny import TINY_LLAMA

READINGS = ("mmap", "direct", "buffered")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), TINY_LLAMA | {"num_hidden_layers": 7}, max_shard_size="400KB")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_the_resident_models_to_the_bit(family, tmp_path, monkeypatch):
    folder = save(tmp_path, FAMILIES[family])
    expected = logits_of(reference(folder))
    assert torch.equal(logits_of(shardwise.load(folder, SHORT, "cpu")[0]), expected)
    for reading in READINGS[:2]:
        monkeypatch.setenv("SHARDWISE_READ", reading)
        model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.9))
        assert streams(model)
        assert torch.equal(logits_of(model), expected), reading


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize(
    ("stored", "run"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16")]
)
def test_casts_give_what_transformers_gives(stored, run, reading, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWISE_READ", reading)
    for name in ("READ_BYTES", "CAST_BYTES", "MAPPED_CAST_BYTES"):  # so that tensors take several reads
        monkeypatch.setattr(disk, name, 12_288)
    folder = save(tmp_path, dtype=getattr(torch, stored))
    width = getattr(torch, run).itemsize / getattr(torch, stored).itemsize
    model, _ = shardwise.load(folder, SHORT, squeezed(folder, 0.9, width), dtype=run)
    assert streams(model)
    batch = torch.cat([PROMPT, PROMPT.flip(1)])
    assert torch.equal(logits_of(model, batch), logits_of(reference(folder, dtype=run), batch))


def test_every_budget_down_to_the_smallest_works(tmp_path, monkeypatch):
    monkeypatch.setattr(lazy_tensor, "SLICE_BYTES", 100_000)
    folder = save(tmp_path, TINY_LLAMA | {"vocab_size": 40_000, "tie_word_embeddings": True})  # a 10 MB head
    expected, outcomes = logits_of(reference(folder)), []
    whole = shardwise.estimate(folder, SHORT.replace(task="generate"), "cpu").peak_bytes
    for budget in (2 * whole, whole - 100_000, whole - 1_000_000, 100_000):
        try:
            model, _ = shardwise.load(folder, SHORT, shardwise.Hardware(on=f"cpu:{budget},disk", reserve=0))
        except DoesNotFitError:
            outcomes.append("refused")
            continue
        torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-5)
        outcomes.append(isinstance(model.lm_head.weight, lazy_tensor.OffloadedTensor))
    assert outcomes == [False, False, True, "refused"]


def test_a_streamed_model_is_an_ordinary_one_from_outside(llama, tmp_path):
    model, tokenizer = shardwise.load(llama, SHORT, squeezed(llama, 0.5))
    plain = reference(llama)
    assert (type(model), model.device, model.dtype, tokenizer) == (type(plain), plain.device, plain.dtype, None)
    assert model.num_parameters() == plain.num_parameters()
    assert torch.equal(model(PROMPT).logits, plain(PROMPT).logits)
    assert len(model(PROMPT, output_hidden_states=True).hidden_states) == 8
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert model.to("cpu") is model
    model.save_pretrained(tmp_path)
    assert torch.equal(reference(tmp_path)(PROMPT).logits, plain(PROMPT).logits)


def test_what_would_silently_go_wrong_is_refused(llama):
    model, _ = shardwise.load(llama, SHORT, squeezed(llama, 0.5))
    assert not model(PROMPT, labels=PROMPT).loss.requires_grad
    with pytest.raises(InputError, match="cannot be moved or cast"):
        model.half()
    with pytest.raises(InputError, match="cannot be changed"), torch.no_grad():
        model.model.layers[-1].mlp.up_proj.weight.zero_()


def test_no_write_to_a_streamed_weight_is_lost(llama):
    import peft

    model, plain = shardwise.load(llama, SHORT, squeezed(llama, 0.5))[0], reference(llama)
    weight, expected = (each.model.layers[-1].mlp.up_proj.weight for each in (model, plain))
    for write in (
        lambda: weight.data.zero_(),
        lambda: setattr(weight, "data", torch.zeros(weight.shape)),
        lambda: weight.__setitem__(3, 0),
        lambda: torch.mul(expected, 0, out=weight),
        lambda: torch._foreach_zero_([weight]),
    ):
        with pytest.raises(InputError, match="cannot be changed"), torch.no_grad():
            write()
    model.model.to("cpu")  # which changes nothing
    assert weight.data.tolist() == weight.data.cpu().numpy().tolist() == expected.tolist()
    copy = torch.zeros(2, *weight.shape)
    copy[1] = weight.data
    assert torch.equal(copy[1], expected) and not copy.requires_grad
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    with pytest.raises(InputError, match="to merge an adapter"):
        tuned.merge_and_unload()


@pytest.mark.parametrize("reading", READINGS[:2])
def test_an_interrupted_pass_leaves_the_model_whole(llama, reading, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("SHARDWISE_READ", reading)
    model, _ = shardwise.load(llama, SHORT, squeezed(llama, 0.5))
    hook = model.model.layers[4].mlp.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(PROMPT)
    hook.remove()
    assert torch.equal(logits_of(model), logits_of(reference(llama)))


@pytest.mark.parametrize("reading", READINGS)
def test_a_file_cut_after_loading_is_an_error_and_not_a_crash(tmp_path, reading, monkeypatch):
    monkeypatch.setenv("SHARDWISE_READ", reading)
    model, _ = shardwise.load(save(tmp_path), SHORT, squeezed(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(RunError, match=r"model\.safetensors changed"):
        model(PROMPT)


@on_linux
def test_a_file_system_without_direct_reads_is_read_through_the_cache(llama, monkeypatch):
    def refusing(path, flags, *rest, opened=os.open, **more):
        if flags & os.O_DIRECT:
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return opened(path, flags, *rest, **more)

    refused = []
    monkeypatch.setenv("SHARDWISE_READ", "direct")
    monkeypatch.setattr(os, "open", refusing)
    assert torch.equal(logits_of(shardwise.load(llama, SHORT, squeezed(llama, 0.5))[0]), logits_of(reference(llama)))
    assert refused


@on_linux
def test_the_way_of_reading_follows_the_page_cache(llama, monkeypatch):
    def run():
        done = shardwise.generate(llama, PROMPT, shardwise.Settings(new_tokens=6), squeezed(llama, 0.5))
        return done.reading, done.outputs

    monkeypatch.setattr(disk, "_bytes_from_disk", lambda: 0)
    reading, outputs = run()
    assert reading == "mmap"
    with monkeypatch.context() as patch:  # every pass comes from the disk after all
        patch.setattr(disk, "_bytes_from_disk", iter(range(0, 10**15, 10**9)).__next__)
        assert run() == ("direct", outputs)
    host = loading.find_host()
    monkeypatch.setattr(loading, "find_host", lambda: host.replace(free_bytes=700_000))
    assert run() == ("direct", outputs)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(0, 9), st.lists(st.integers(0, 4), max_size=30))
def test_the_ring_never_writes_over_a_unit_that_is_in_use_or_on_its_way(sizes, spare, order):
    units = [Unit(str(index), []) for index in range(len(sizes))]
    cells, writing = [None] * (max(sizes) + spare), {}

    def start(unit, offset):
        span = range(offset, offset + sizes[units.index(unit)])
        assert not any(set(span) & set(other) for other in writing.values())
        cells[span.start : span.stop] = [unit] * len(span)
        writing[unit] = span
        return lambda: (writing.pop(unit, None), span)[1]

    ring = Ring(dict(zip(units, sizes, strict=True)), len(cells), start)
    for unit in (units[index % len(units)] for index in order):
        assert all(cells[at] is unit for at in ring.take(unit))
        ring.give_back(unit)
    assert len(cells) == max(sizes) + spare


def test_the_ring_learns_that_an_encoder_runs_only_once():
    encoder, *decoder = units = [Unit(name, []) for name in "eabc"]
    started = []
    ring = Ring(dict.fromkeys(units, 1), 2, lambda unit, offset: (started.append(unit.name), list)[1])
    for unit in [encoder, *decoder * 4]:
        ring.take(unit)
        ring.give_back(unit)
    assert "".join(started).endswith("abcabcabcab")


MEASURE = """
import sys, torch, transformers, shardwise, shardwise.inference.loading
transformers.LlamaForCausalLM
status = lambda key: next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(key))
imports = status("VmRSS")
model, _ = shardwise.load(sys.argv[1], shardwise.Settings(seq=512, new_tokens=3), sys.argv[2])
model.generate(torch.arange(512)[None], max_new_tokens=3)
print(status("VmHWM") - imports)
"""


@on_linux
def test_resident_memory_stays_within_the_budget_under_a_cast_and_a_long_prompt(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 8000}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=4))
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    for weight in model.parameters():
        weight.fill_(0.01)
    model.save_pretrained(tmp_path)
    budget = 100 * 2**20  # of 205 MiB in fp32
    command = [sys.executable, "-c", MEASURE, tmp_path, f"cpu:{budget},disk"]
    peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert 0.5 * budget < peak <= 1.05 * budget
