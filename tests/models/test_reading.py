"""Configs as people bring them: clean, oddly saved, and broken."""

import http.server
import json
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardwise import InputError, ModelRef
from shardwise.models.presets import presets
from shardwise.models.read import model_from_config, read_model
from tests.tiny import TINY_LLAMA, write_config

TINY_PARAMETERS = 180_800  # 2 × 256 × 64 + 4 × (12,288 + 24,576 + 128) + 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_and_line_end_reads_alike(tmp_path, encoding):
    text = "\r\n" + json.dumps(TINY_LLAMA | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_model(tmp_path).shape.parameters == TINY_PARAMETERS


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(TINY_LLAMA).encode()[:-20], "cut short"),
        (b"", "empty"),
        (b"hidden_size: 64", "not valid JSON"),
        (b"[1]", "JSON list"),
        (b"\x80\x81\xfe", "not JSON text"),
        (b"[" * 100_000, "not JSON text"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"{}", "model_type"),
        (b" " * (10 * 2**20 + 1), "larger than 10.0 MiB"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_named_with_its_fault(cli, tmp_path, data, cause):
    (tmp_path / "config.json").write_bytes(data)
    result = cli("estimate", tmp_path, "--on", "cpu")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert "config.json" in result.err


@pytest.mark.parametrize("value", [0, -64, "wide", "64", 64.5, True, [64], float("nan"), 10**12])
def test_a_bad_size_is_named_with_its_value(value):
    with pytest.raises(InputError, match="hidden_size") as caught:
        model_from_config(TINY_LLAMA | {"hidden_size": value})
    assert repr(value) in caught.value.message


def test_a_missing_size_is_an_assumption_if_it_has_a_default_and_else_an_error():
    model = model_from_config({key: value for key, value in TINY_LLAMA.items() if key != "vocab_size"})
    assert model.shape.vocab == 32000
    assert "vocab_size=32000" in model.notes[0].text
    with pytest.raises(InputError, match="no `hidden_size`"):
        model_from_config({"model_type": "chatglm"})


def test_limits_are_refused_at_once():
    assert len(model_from_config(TINY_LLAMA | {"num_hidden_layers": 10_000}).shape.blocks) == 10_000
    with pytest.raises(InputError, match="limit of 10,000"):
        model_from_config(TINY_LLAMA | {"num_hidden_layers": 10**8})


def test_heads_must_divide():
    with pytest.raises(InputError, match="multiple of `num_key_value_heads`"):
        model_from_config(TINY_LLAMA | {"num_key_value_heads": 3})


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(InputError) as caught:
        read_model("lama-3.1-8b")
    assert "did you mean `llama-3.1-8b`" in caught.value.hint


def test_a_hub_id_with_a_preset_is_that_preset():
    by_id, by_name = read_model("meta-llama/llama-3.1-8B-instruct"), read_model("llama-3.1-8b")
    assert by_id.id.fingerprint == by_name.id.fingerprint
    assert by_id.location == "meta-llama/Llama-3.1-8B-Instruct"


def test_overrides_reach_aliases_nested_configs_and_layer_lists(tmp_path):
    def depth(name, **changes):
        return len(read_model(ModelRef(name=name, overrides=changes)).shape.blocks)

    assert depth("gpt2", num_hidden_layers=3) == 3
    assert depth("falcon-40b", num_hidden_layers=3) == 3
    assert depth("bloom-176b", n_layer=3) == 3
    assert depth("gemma-3-4b", num_hidden_layers=3) == 3
    listed = write_config(tmp_path, model_type="qwen3", layer_types=["full_attention"] * 4)
    assert depth(listed, num_hidden_layers=6) == 6
    with pytest.raises(InputError, match="did you mean `num_hidden_layers`"):
        depth("tiny-llama", num_hiden_layers=3)


def test_an_option_outside_the_description_is_not_guessed():
    assert model_from_config(TINY_LLAMA | {"hidden_act": "xielu"}).shape is None
    assert model_from_config({"model_type": "gpt2", "add_cross_attention": True}).shape is None


def test_allamo_training_config_sets_the_workload(cli, tmp_path):
    flat = {"n_embd": 96, "n_head": 4, "head_size": 32, "n_layer": 2, "block_size": 48, "batch_size": 3}
    (tmp_path / "train.json").write_text(json.dumps(flat | {"dtype": "bfloat16-true"}))
    answer = cli("estimate", tmp_path / "train.json", "--task", "train", "--on", "a100", "--json").json
    block = 4 * 96 * 128 + 3 * 96 * 256 + 2 * 96  # 8/3 of 96, rounded up to 256
    assert answer["parameters"] == 2 * 32000 * 96 + 2 * block + 96
    assert (answer["layout"]["batch"], answer["workload"]["seq"]) == (3, 48)
    assert answer["workload"]["precision"] == "bf16-true"


def test_allamo_options_beyond_llama_are_counted():
    args = {"n_embd": 64, "n_head": 4, "head_size": 16, "n_layer": 1, "intermediate_size": 128}
    plain = model_from_config({"model_args": args}).shape
    extended = model_from_config({"model_args": args | {"qk_norm": True, "attn_output_gate": True}}).shape
    assert extended.parameters - plain.parameters == 2 * 16 + 64 * 64
    assert (plain.native, extended.native) == (True, False)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@given(st.data())
def test_a_damaged_config_gives_an_answer_or_our_own_error(cli, tmp_path_factory, data):
    config = dict(presets()[data.draw(st.sampled_from(sorted(presets())))].config)
    keys = [*config, "layer_types", "quantization_config", "rope_parameters", "head_dim", "model_args"]
    config |= data.draw(st.dictionaries(st.sampled_from(keys), JSON_VALUES, min_size=1, max_size=2))
    folder = write_config(tmp_path_factory.mktemp("config"), config)
    try:
        described = read_model(folder).shape is not None
    except InputError:
        return
    if described:
        assert cli("estimate", folder, "--task", "train", "--on", "h100", "--seq", 16).status in (0, 1, 2)


class _Gated(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def test_a_gated_or_unreachable_hub_points_to_presets_and_tokens(tmp_path, monkeypatch):
    def ask():
        command = [sys.executable, "-m", "shardwise", "estimate", "someone/llama-3.1-8b-tuned", "--on", "cpu"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), _Gated) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        gated = ask()
        server.shutdown()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    unreachable = ask()
    assert (gated.returncode, unreachable.returncode) == (2, 2)
    assert "is gated" in gated.stderr
    assert "nearest preset is `llama-3.1-8b`" in unreachable.stderr
    assert all("HF_TOKEN" in result.stderr and "Traceback" not in result.stderr for result in (gated, unreachable))


def test_models_lists_the_presets(cli):
    listed = {model["name"]: model for model in cli("models", "--json").json["models"]}
    assert len(listed) >= 40
    assert listed["mixtral-8x7b"]["active_parameters"] == 12_879_925_248  # Mistral AI's "12.9B"
    table = cli("models", "phi").out.partition("\n\n")[0]
    assert [line.split()[0] for line in table.splitlines()] == ["Preset", "phi-3-mini", "phi-4"]
