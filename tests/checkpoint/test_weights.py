"""Opening other programs' checkpoints and matching them to a model."""

import json
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

from shardwise import InputError, checkpoint
from shardwise.checkpoint.matching import match_weights
from shardwise.checkpoint.weights import open_weights
from shardwise.modeling.skeleton import build_skeleton, config_from_dict, restore_buffers, saved_buffers
from tests import tiny
from tests.checkpoint.samples import cut, edit_json, logits, same_state, write_bin

INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 12, "num_hidden_layers": 1}


def opened(path):
    weights = open_weights(path)
    model = build_skeleton(config_from_dict(weights.config))
    return model, match_weights(weights, model)


def read_all(path):
    return {name: one.read() for name, one in opened(path)[1].items()}


def test_folders_of_every_layout_give_the_same_weights(llama, sharded, tmp_path):
    llama.save_pretrained(tmp_path / "one")
    llama.save_pretrained(tmp_path / "variant", max_shard_size="300KB", variant="fp16")
    write_bin(tmp_path / "bin", llama)
    torch.save(["not", "weights"], tmp_path / "bin" / "training_args.bin")
    write_bin(tmp_path / "old", llama, _use_new_zipfile_serialization=False)
    llama.config.save_pretrained(tmp_path / "bins")
    for number in (1, 2):
        part = dict(list(llama.state_dict().items())[number - 1 :: 2])
        torch.save(part, tmp_path / "bins" / f"pytorch_model-{number}-of-2.bin")
    (tmp_path / "snapshot").mkdir()
    for file in sharded.iterdir():  # as the Hub's cache holds them
        (tmp_path / "snapshot" / file.name).symlink_to(f"../source/{file.name}")
    for place in ("one", "variant", "bin", "old", "bins", "snapshot", f"source/{INDEX}", f"source/{SECOND}"):
        assert same_state(read_all(tmp_path / place), llama.state_dict()), place
    (sharded / INDEX).unlink()
    assert same_state(read_all(sharded), llama.state_dict())


def test_several_variants_need_a_choice(llama, tmp_path):
    for variant in ("fp16", "ema"):
        llama.save_pretrained(tmp_path, variant=variant)
    with pytest.raises(InputError, match=r"several sets.*model\.ema\.safetensors, model\.fp16\.safetensors"):
        open_weights(tmp_path)
    assert open_weights(tmp_path / "model.fp16.safetensors").files == (tmp_path / "model.fp16.safetensors",)


def _drop_shard_and_index(folder):
    (folder / SECOND).unlink()
    (folder / INDEX).unlink()


def _configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def _index(name):
    return lambda folder: edit_json(folder / INDEX, weight_map={"lm_head.weight": name})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (_drop_shard_and_index, f"{SECOND} is missing"),
        (lambda folder: cut(folder / SECOND), f"{SECOND} is cut short"),
        (lambda folder: (folder / SECOND).write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda folder: (folder / SECOND).write_text("<html>Not found</html>"), f"{SECOND} is not a safetensors"),
        (lambda folder: cut(folder / INDEX), f"{INDEX} is cut short"),
        (lambda folder: cut(folder / "config.json"), "config.json is cut short"),
        (_index("../other.safetensors"), "outside its folder"),
        (_index("/other.safetensors"), "outside its folder"),
        (_index(7), "outside its folder"),
        (_configure(num_hidden_layers=3), "more layers than the config's 3: it holds model.layers.3"),
        (_configure(num_hidden_layers=5), "lacks 9 of the model's tensors: model.layers.4"),
        (_configure(intermediate_size=96), "down_proj.weight has the shape [64, 128]"),
    ],
)
def test_faults_are_named_before_any_weight_is_read(sharded, cli, tmp_path, damage, message):
    damage(sharded)
    with pytest.raises(InputError) as raised:
        opened(sharded)
    assert message in raised.value.message
    for command in ("inspect", "verify"):
        result = cli("checkpoint", command, sharded, "--json")
        assert result.status == 1
        assert message in result.json["problems"][0]["message"]
    result = cli("checkpoint", "convert", sharded, tmp_path / "out")
    assert (result.status, message in result.err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_harmless_extras_pass_and_others_do_not(llama, tmp_path):
    harmless = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8), "v_head.weight": torch.ones(1, 64)}
    assert same_state(read_all(write_bin(tmp_path, llama, llama.state_dict() | harmless)), llama.state_dict())
    for name in ("model.layers.1.self_attn.q_proj.bias", "model.layers.1.self_attn.q_norm.weight", "lm_head.bias"):
        with pytest.raises(InputError, match=f"holds {name}, for which"):
            opened(write_bin(tmp_path, llama, llama.state_dict() | {name: torch.ones(64)}))


def test_an_absent_head_is_not_taken_for_a_tied_one(llama, tmp_path):
    state = {name: value for name, value in llama.state_dict().items() if name != "lm_head.weight"}
    with pytest.raises(InputError, match=r"lacks 1 of the model's tensors: lm_head\.weight"):
        opened(write_bin(tmp_path, llama, state))


def test_a_pair_stored_apart_is_untied_as_transformers_does(llama, sharded):
    edit_json(sharded / "config.json", tie_word_embeddings=True)
    model, sources = opened(sharded)
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    assert torch.equal(sources["lm_head.weight"].read(), llama.lm_head.weight)
    with pytest.raises(InputError, match="holds different values for the two"):  # a user's own model is not altered
        checkpoint.load(sharded, tiny.build(tie_word_embeddings=True))


@pytest.mark.parametrize("changes", [MIXTRAL, {"model_type": "gpt_neox"}, {"tie_word_embeddings": True}], ids=str)
def test_a_skeleton_filled_from_converted_keys_is_the_model(changes, tmp_path):
    original = tiny.build(**changes)
    original.save_pretrained(tmp_path)
    model, sources = opened(tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.num_parameters() == original.num_parameters()
    buffers = saved_buffers(model)
    restore_buffers(model.to_empty(device="cpu"), buffers)
    for name, target in model.state_dict().items():
        sources[name].fill(target)
    assert torch.equal(logits(model), logits(original))


def test_fused_experts_are_sliced_from_their_own_tensors_and_counted(tmp_path):
    model = tiny.build(**MIXTRAL)
    model.save_pretrained(tmp_path)
    name, region = "model.layers.0.mlp.experts.gate_up_proj", (slice(9, 12), slice(100, 150), slice(3, 9))
    assert torch.equal(opened(tmp_path)[1][name].read(region), model.state_dict()[name][region])
    state = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del state["model.layers.0.block_sparse_moe.experts.5.w3.weight"]
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks the tensor \S+experts\.5\.w3\.weight"):
        opened(tmp_path)


def test_a_base_models_names_gain_their_prefix(tmp_path):
    model = tiny.build({"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 100})
    state = model.transformer.state_dict() | {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4),
        "h.0.attn.masked_bias": torch.ones(()),
    }
    assert same_state(read_all(write_bin(tmp_path, model, state)), model.state_dict())


def test_t5_keeps_the_head_that_its_config_asks_for():
    sizes = {"model_type": "t5", "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
    tied, apart = (build_skeleton(config_from_dict(sizes | {"tie_word_embeddings": tie})) for tie in (True, False))
    assert isinstance(tied, transformers.T5ForConditionalGeneration)
    assert apart.num_parameters() - tied.num_parameters() == 50 * 8


def test_sinusoids_that_are_never_saved_are_made_again(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 50, "pad_token_id": 0}
    model = transformers.MarianMTModel(transformers.MarianConfig(**sizes, decoder_start_token_id=0))
    model.save_pretrained(tmp_path)
    assert same_state(read_all(tmp_path), model.state_dict())


class Holder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.submodule = model


@pytest.mark.parametrize(
    "wrap",
    [
        "module.{}".format,
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "_orig_mod.module.{}".format,
        lambda name: name.replace(".self_attn", "._orig_mod.self_attn").replace(".mlp", "._orig_mod.mlp"),
    ],
)
def test_wrapper_names_load_into_plain_and_wrapped_models_and_are_saved_clean(llama, tmp_path, wrap):
    state = Holder(llama).state_dict()
    torch.save({wrap(name): value for name, value in state.items()}, tmp_path / "wrapped.pt")
    plain, inner = Holder(tiny.build(seed=1)), Holder(tiny.build(seed=2))
    wrapped = torch.compile(nn.DataParallel(inner))
    for target, holder in ((plain, plain), (wrapped, inner)):
        checkpoint.load(tmp_path / "wrapped.pt", target)
        assert same_state(holder.cpu().state_dict(), state)
    step = checkpoint.save(tmp_path / "run", wrapped, step=1)
    assert {tensor.name for tensor in checkpoint.inspect(step).tensors} == state.keys()


def test_colliding_names_and_no_matching_name_are_errors(llama, tmp_path):
    torch.save({"a.weight": torch.ones(1), "module.a.weight": torch.zeros(1)}, tmp_path / "both.pt")
    with pytest.raises(InputError, match=r"a\.weight and module\.a\.weight collide"):
        checkpoint.convert(tmp_path / "both.pt", tmp_path / "out")
    torch.save({"a.weight": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(InputError, match=r"no tensor in .* matches the model"):
        checkpoint.load(tmp_path / "other.pt", llama)


class Touches:
    """Unpickled without restriction, it makes a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_pickle_can_run_code(cli, tmp_path):
    mark = tmp_path / "ran"
    torch.save({"weight": torch.ones(2), "more": Touches(mark)}, tmp_path / "new.pt")
    torch.save({"more": Touches(mark)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    assert cli("checkpoint", "inspect", tmp_path / "dcp", "--json").json["parameters"] == 2
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(Touches(mark)))
    for name in ("new.pt", "old.pt", "dcp"):
        assert "would run" in cli("checkpoint", "verify", tmp_path / name, "--json").json["problems"][0]["message"]
        assert cli("checkpoint", "convert", tmp_path / name, tmp_path / "out").status == 2
    assert not mark.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(llama, sharded, encoding):
    for path in (sharded / INDEX, sharded / "config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding=encoding, newline="\r\n")
    assert same_state(read_all(sharded), llama.state_dict())
