"""Models that we know nothing about, and several devices. Without a GPU, those are simulated."""

import copy
import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import shardwise
from shardwise.checkpoint.formats.safetensors import read_safetensors
from shardwise.cost.memory.offload import device_memories, device_places, main_place, place_of
from shardwise.inference.dispatch import prove, spread
from shardwise.inference.offload import streamer
from shardwise.inference.offload.disk_cache import converted, with_extents
from shardwise.inference.offload.streamer import LoadTarget, Streamer, complete
from shardwise.meter.tensors import held_bytes
from shardwise.modeling.blocks import find_blocks, weight_pieces
from shardwise.search.placement.device_map import place
from shardwise.spec.errors import InputError
from shardwise.spec.units import MiB
from tests.inference import own_code
from tests.inference.folders import (
    PROMPT,
    SHORT,
    add_tokenizer,
    edit_json,
    greedy,
    logits_of,
    reference,
    save,
    squeezed,
)
from tests.inference.tables import AMPLE, cluster
from tests.tiny import TINY_LLAMA, build

CPU = torch.device("cpu")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).relu())


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.stack = nn.Embedding(256, 64), nn.ModuleList(Residual() for _ in range(4))
        self.out = nn.Linear(64, 256)

    def forward(self, ids):
        hidden = self.table(ids)
        for block in self.stack:
            hidden = block(hidden)
        return self.out(hidden)


class Simulated(TorchFunctionMode):
    """CPU tensors that carry the name of another device, and refuse to mix as CUDA tensors do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == torch.Tensor.device.__get__:
            return getattr(args[0], "at", CPU)
        if func is torch.Tensor.to and isinstance(args[1], torch.device):
            moved = args[0].clone()
            moved.at = args[1]
            return moved
        places = {
            leaf.at for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and hasattr(leaf, "at")
        }
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {sorted(map(str, places))}")
        result = func(*args, **kwargs)
        for leaf in tree_leaves(result) if places else ():
            if isinstance(leaf, torch.Tensor):
                leaf.at = next(iter(places))
        return result


def on_two_devices(model, device_map):
    target = LoadTarget(device_map, {index: torch.device("cuda", index) for index in (0, 1)}, 0)
    for name, parameter in model.named_parameters():
        parameter.at = target.device(name)
    spread(model, target)
    return target


def test_the_repeated_block_of_a_plain_module_is_found_and_kept_whole():
    model = Plain()
    expected, pieces = model(PROMPT), weight_pieces(model)
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert sum(piece.weight_bytes for piece in pieces) == size
    device_map = place(pieces, cluster(*[int(0.7 * size)] * 2))
    assert device_map == {"table": 0, "stack.0": 0, "stack.1": 0, "stack.2": 1, "stack.3": 1, "out": 1}
    on_two_devices(model, device_map)
    with Simulated():
        assert torch.equal(model(PROMPT), expected)
    assert find_blocks(model, "Linear")[:2] == ["stack.0.up", "stack.0.down"]
    with pytest.raises(InputError, match="did you mean `Residual`"):
        find_blocks(model, "Residul")


def test_blocks_are_found_however_they_are_held():
    flat = nn.Sequential(nn.Embedding(9999, 64), Residual(), Residual(), nn.Linear(64, 8))
    assert find_blocks(flat) == ["1", "2"]
    assert find_blocks(build(num_hidden_layers=1)) == ["model.layers.0"]
    with pytest.raises(InputError, match="no repeated block"):
        find_blocks(Residual())


def stacking(**changes):
    torch.manual_seed(0)
    model = own_code.StackingForGeneration(own_code.StackingConfig(**changes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def four_tokens(model):
    ids, stacked, tokens = PROMPT, None, []
    for _ in range(4):
        out = model(ids, stacked)
        ids, stacked = out.logits[:, -1:].argmax(-1), out.hidden_states
        tokens.append(ids.item())
    return tokens


HALVES = {"transformer.word_embeddings": 0, "transformer.final_layernorm": 0, "lm_head": 0} | {
    f"transformer.layers.{index}": index // 2 for index in range(4)
}


def test_a_cache_stacked_across_devices_gives_the_same_tokens():
    model = stacking()
    expected = four_tokens(model)
    target = on_two_devices(model, HALVES)
    with Simulated():
        with pytest.raises(RuntimeError, match="same device"):
            four_tokens(model)
        prove(model, target, partial(four_tokens, model))
        assert four_tokens(model) == expected


def test_code_that_cannot_be_spread_is_named_at_load_time():
    model = stacking(mixes=True)
    target = on_two_devices(model, HALVES)
    with Simulated(), pytest.raises(InputError, match=r"`transformer` \(StackingModel\) .* cuda:0 and cuda:1"):
        prove(model, target, partial(four_tokens, model))


def with_own_code(folder):
    model = stacking(num_layers=5)
    model.save_pretrained(folder)
    shutil.copy(own_code.__file__, folder / "modeling_stacking.py")
    classes = {"AutoConfig": "StackingConfig", "AutoModel": "StackingForGeneration"}
    edit_json(folder / "config.json", auto_map={auto: f"modeling_stacking.{name}" for auto, name in classes.items()})
    with (folder / "modeling_stacking.py").open("a") as file:
        file.write(f"\nopen({json.dumps(str(folder / 'ran'))}, 'w').close()\n")
    add_tokenizer(folder)
    return model


def test_a_models_own_code_runs_when_trusted_and_only_then(tmp_path, cli, monkeypatch):
    folder = tmp_path / "own"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = with_own_code(folder)
    args = ("generate", folder, "--prompt", "abc", "d", "--new-tokens", 4, "--reserve", 0, "--json")
    refused = cli(*args)
    assert refused.status == 2
    assert "--trust-remote-code" in refused.err
    assert not (folder / "ran").exists()
    for on in ("cpu", squeezed(folder).on):
        result = cli(*args, "--trust-remote-code", "--on", on)
        assert result.status == 0, result.err
        assert "Each StackingBlock stays whole" in result.err
        assert [each["token_ids"] for each in result.json["outputs"]] == [
            greedy(model, ids, 4) for ids in ([64, 65, 66], [67])
        ]
        assert (result.json["reading"] is None) == (on == "cpu")


class LateLink:
    """A copy stream that does its work as late as the events allow, and spoils a target as early as they do."""

    class Event:
        def __init__(self, pairs=()):
            self.pairs = list(pairs)

        def synchronize(self):
            with torch.inference_mode():
                while self.pairs:
                    source, target = self.pairs.pop()
                    target.copy_(source)

    def __init__(self, device):
        self.computed, self.compute_after, self.pin = self.Event, self.Event.synchronize, lambda memory: None

    def allocate(self, size_bytes):
        LateLink.allocated = size_bytes
        return torch.empty(size_bytes, dtype=torch.uint8)

    def copy(self, sources, targets, *, after):
        with torch.inference_mode():
            for target in targets:
                target.fill_(torch.nan)
        return self.Event(zip(sources, targets, strict=True))


def with_buffers():
    """The tiny Llama, with a computed buffer of 1 MiB in every layer that its output depends on."""
    model = build(num_hidden_layers=6).eval()
    for index, layer in enumerate(model.model.layers):
        layer.mlp.register_buffer("table", torch.full((MiB // 4,), 1.0 + index), persistent=False)
        layer.mlp.register_forward_hook(lambda mlp, args, out: out * mlp.table[-1])
    return model


def placed(model, devices, gpu, folder):
    pieces = weight_pieces(model)
    device_map = place(pieces, devices)
    memories = dict(zip(device_places(device_map, devices), device_memories(pieces, device_map, devices), strict=True))
    assert all(memory.fits for memory in memories.values())
    rooms = {at: memory.parts["temporaries"] for at, memory in memories.items()}
    target = LoadTarget(device_map, {0: gpu}, main_place(device_map, devices), rooms)
    save_file(model.state_dict(), folder / "model.safetensors")
    stored = read_safetensors(folder / "model.safetensors")
    weights = complete(model, with_extents(stored, dict.fromkeys(stored, torch.float32)), target)
    weights = converted(weights, lambda name: place_of(name, device_map) == "disk", folder / "cache")
    Streamer(model, weights, target).attach("direct")
    return target


@pytest.mark.parametrize(("ram", "tiers"), [(AMPLE, {0, "cpu"}), (5 * MiB, {0, "cpu", "disk"}), (None, {0, "disk"})])
def test_buffers_are_counted_and_move_with_their_layer(ram, tiers, tmp_path, monkeypatch):
    monkeypatch.setattr(streamer, "Link", LateLink)
    model = with_buffers()
    expected = logits_of(copy.deepcopy(model))
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    target = placed(model, cluster(3 * MiB, cpu=ram, disk=AMPLE), CPU, tmp_path)
    assert {place_of(name, target.device_map) for name in names} == tiers
    torch.testing.assert_close(logits_of(model), expected, rtol=0, atol=1e-5)
    resident = [
        tensor for tensor in (*model.parameters(), *model.buffers()) if type(tensor).__name__ != "OffloadedTensor"
    ]
    assert held_bytes(resident) + LateLink.allocated <= 3 * MiB


@pytest.mark.gpu
@pytest.mark.parametrize("ram", [AMPLE, 5 * MiB, None])
def test_a_gpu_holds_no_more_than_planned_while_it_streams(ram, tmp_path):
    model, gpu = with_buffers(), torch.device("cuda", 0)
    expected = logits_of(copy.deepcopy(model).to(gpu))  # also makes cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    spread(model, placed(model, cluster(3 * MiB, cpu=ram, disk=AMPLE), gpu, tmp_path))
    assert torch.equal(logits_of(model), expected)
    assert torch.cuda.max_memory_allocated() - before <= 3 * MiB


@pytest.mark.gpu
@pytest.mark.parametrize(
    "on", ["gpu", "gpu:40MiB,cpu", "gpu:40MiB,cpu:60MiB,disk", "gpu:40MiB,disk", "2xgpu:60MiB", "2xgpu:30MiB,cpu"]
)
def test_gpus_give_the_resident_models_logits(on, tmp_path):
    if on.startswith("2x") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = save(tmp_path, TINY_LLAMA | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12})
    model, _ = shardwise.load(folder, SHORT, shardwise.Hardware(on=on, reserve=0), dtype="bfloat16")
    assert (len(set(model.hf_device_map.values())) > 1) == (on != "gpu")
    # `load` leaves cuDNN's attention out, which rounds otherwise and is the default from Hopper on.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        expected = logits_of(reference(folder, dtype="bfloat16", device_map=0))
    assert torch.equal(logits_of(model), expected)


@pytest.mark.gpu
def test_generate_measures_the_gpu(tmp_path):
    done = shardwise.generate(save(tmp_path), PROMPT, shardwise.Settings(new_tokens=4), shardwise.Hardware(num_gpus=1))
    assert done.runs[0].peak_bytes[0] >= done.prediction.devices[0].parts["weights"]
