"""Adapters and checkpoints as people have them: damaged, partial, unusual, or from another trainer."""

import json
import shlex

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import shardwise
from shardwise import checkpoint
from shardwise.spec.errors import InputError
from tests import tiny
from tests.checkpoint.samples import IDS, edit_json, logits, pretrained, same_state
from tests.inference.folders import FAMILIES, SHORT, add_tokenizer, greedy, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FILE = "adapter_model.safetensors"


@pytest.fixture
def base(tmp_path):
    return add_tokenizer(save(tmp_path / "base"))


def tune(model, folder, **options):
    """Save a trained adapter in `folder`, and return peft's live model."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options)
    live = peft.get_peft_model(model, config)
    live.save_pretrained(folder)
    return live.eval()


def assert_like(live, folder, out):
    checkpoint.convert(folder, out)
    for model in (pretrained(out), shardwise.load(folder, SHORT, "cpu")[0]):
        torch.testing.assert_close(logits(model), logits(live), atol=1e-4, rtol=0)


def said(result):
    return " ".join((result.out + result.err).split())


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors: {}, "holds no tensors"),
        (lambda tensors: {name: torch.empty(0) for name in tensors}, "holds empty tensors"),
        (lambda tensors: {name: one.flatten() for name, one in tensors.items()}, "are flattened"),
        (lambda tensors: {name: one for name, one in tensors.items() if "lora_A" in name}, "only one of the two"),
        (lambda tensors: {"base_model.model.model.norm.weight": torch.ones(64)}, "holds no LoRA matrices"),
    ],
)
def test_an_adapter_that_was_not_saved_whole_is_named(cli, base, tmp_path, damage, words):
    tune(pretrained(base), folder := tmp_path / "adapter")
    save_file(damage(load_file(folder / FILE)), folder / FILE)
    for status, command in (
        (1, ("checkpoint", "verify", folder)),
        (2, ("checkpoint", "convert", folder, tmp_path / "out")),
        (2, ("generate", folder, "--prompt", "Hi", "--on", "cpu")),
    ):
        result = cli(*command)
        assert (result.status, words in said(result)) == (status, True), said(result)


def test_a_targeted_layer_without_its_adapter_is_warned_of(base, tmp_path):
    tune(pretrained(base), folder := tmp_path / "adapter")
    save_file(
        {name: one for name, one in load_file(folder / FILE).items() if "3.self_attn.v" not in name}, folder / FILE
    )
    edit_json(folder / "adapter_config.json", modules_to_save=["lm_head"])
    (warning,) = checkpoint.convert(folder, tmp_path / "out").warnings
    assert "nothing for model.layers.3.self_attn.v_proj, lm_head, which its config trains" in warning


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_next_years_variant": True}, "`use_next_years_variant` = True"),
        ({"damping": 0}, "`damping` = 0"),
        ({"kasa_config": {"beta": 0.1}}, "`kasa_config`"),
        ({"use_bdlora": {"nblocks": 2}}, "`use_bdlora`"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "`layer_replication`"),
        ({"init_lora_weights": "lora_ga"}, "`init_lora_weights` = 'lora_ga'"),
        ({"init_lora_weights": "OLoRA"}, "`init_lora_weights` = 'OLoRA'"),
        ({"peft_type": "ADALORA"}, "`peft_type` = 'ADALORA'"),
        ({"use_dora": True}, "lacks DoRA's magnitudes"),
        ({"r": 8}, "has rank 4, and its config says 8"),
        ({"lora_alpha": "many"}, "lora_alpha"),
        ({"trainable_token_indices": [3]}, "`trainable_token_indices`"),
    ],
)
def test_an_option_that_a_merge_cannot_follow_is_refused_by_name(base, tmp_path, changes, words):
    tune(pretrained(base), folder := tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=words):
        checkpoint.convert(folder, tmp_path / "out")
    with pytest.raises(InputError, match=words):
        shardwise.load(folder, SHORT, "cpu")


def test_options_that_are_switched_off_are_passed_over(base, tmp_path):
    live = tune(pretrained(base), folder := tmp_path / "adapter", lora_dropout=0.1, layers_to_transform=[1])
    unknown = {"use_next_years_variant": False, "next_years_config": None, "more_patterns": {}, "more_layers": []}
    edit_json(folder / "adapter_config.json", init_lora_weights="gaussian", qalora_group_size=32, **unknown)
    assert_like(live, folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [
        ("llama", {"lora_bias": True}, "`lora_bias` cannot be merged into model.layers.0.self_attn.q_proj"),
        ("opt", {"target_modules": ["embed_positions"]}, "no plain linear layer or embedding"),
    ],
)
def test_what_no_merged_model_could_compute_is_refused(tmp_path, family, options, words):
    tune(pretrained(save(tmp_path / "base", FAMILIES[family])), tmp_path / "adapter", **options)
    with pytest.raises(InputError, match=words):
        checkpoint.convert(tmp_path / "adapter", tmp_path / "out")


def test_an_adapted_head_leaves_t5_its_scaling(tmp_path):
    sizes = {"vocab_size": 97, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    saved = json.loads((tmp_path / "base" / "config.json").read_text())
    del saved["scale_decoder_outputs"]  # as in the published configs
    (tmp_path / "base" / "config.json").write_text(json.dumps(saved))
    read = transformers.AutoModelForSeq2SeqLM.from_pretrained
    live = tune(read(tmp_path / "base"), tmp_path / "adapter", target_modules=["lm_head"])
    checkpoint.convert(tmp_path / "adapter", tmp_path / "out")
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS}
    for model in (read(tmp_path / "out"), shardwise.load(tmp_path / "adapter", SHORT, "cpu")[0]):
        torch.testing.assert_close(model(**inputs).logits, live(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocab", [256, 260])
def test_a_head_that_peft_ties_to_a_trained_embedding_loses_its_bias(tmp_path, vocab):
    config = FAMILIES["gpt2"] | {"model_type": "gptj", "rotary_dim": 8, "tie_word_embeddings": True}
    model = pretrained(save(tmp_path / "base", config))
    model.resize_token_embeddings(vocab, mean_resizing=False)
    live = tune(model, tmp_path / "adapter", modules_to_save=["lm_head"], ensure_weight_tying=True)
    assert_like(live, tmp_path / "adapter", tmp_path / "out")


def test_a_base_that_is_gone_is_named_as_the_adapters(cli, base, tmp_path):
    tune(pretrained(base), folder := tmp_path / "adapter")
    base.rename(tmp_path / "moved")
    assert "check `base_model_name_or_path`" in said(cli("generate", folder, "--prompt", "Hi", "--on", "cpu"))


@pytest.mark.parametrize(("tokenizer", "own_ends", "ends"), [(True, None, [2, 7]), (False, [9], [9])])
def test_the_bases_settings_stay_unless_the_adapter_has_its_own(base, tmp_path, tokenizer, own_ends, ends):
    edit_json(base / "generation_config.json", eos_token_id=[2, 7])
    (base / "LICENSE").write_text("Terms")
    tune(pretrained(base), folder := tmp_path / "adapter")
    if tokenizer:
        add_tokenizer(folder, chat=True)
    if own_ends:
        transformers.GenerationConfig(eos_token_id=own_ends).save_pretrained(folder)
    checkpoint.convert(folder, out := tmp_path / "out")
    for source in (out, folder):
        model, loaded = shardwise.load(source, SHORT, "cpu")
        assert (model.generation_config.eos_token_id, bool(loaded.chat_template)) == (ends, tokenizer)
    assert (out / "LICENSE").read_text() == "Terms"


def test_a_vocabulary_that_grew_takes_its_new_tokens(base, tmp_path):
    model = pretrained(base)
    model.resize_token_embeddings(260, mean_resizing=False)
    live = tune(model, folder := tmp_path / "adapter")
    assert_like(live, folder, tmp_path / "out")
    assert pretrained(tmp_path / "out").config.vocab_size == 260
    settings = shardwise.Settings(task="generate", seq=3, new_tokens=4)
    plan = shardwise.plan(folder, settings, "cpu").plan
    made = shardwise.generate(folder, [5, 259, 257], plan=plan, decoding=shardwise.Decoding(temperature=0))
    assert list(made.outputs[0].token_ids) == greedy(live.merge_and_unload(), [5, 259, 257], 4)


@pytest.mark.parametrize(("family", "target", "nested"), [("llama", "q_proj", True), ("gpt2", "c_proj", False)])
def test_an_adapter_on_a_base_stored_in_4_bits_runs(cli, tmp_path, family, target, nested):
    pytest.importorskip("bitsandbytes")
    how = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=nested
    )
    read = transformers.AutoModelForCausalLM.from_pretrained
    plain = save(tmp_path / "plain", FAMILIES[family])
    read(plain, quantization_config=how, device_map="cpu").save_pretrained(base := tmp_path / "base")
    live = tune(read(add_tokenizer(base), device_map="cpu"), folder := tmp_path / "adapter", target_modules=[target])
    for layer in live.modules():  # some chips get a bf16 kernel of their own
        layer.support_avx512bf16_for_cpu = False
    assert_like(live, folder, tmp_path / "out")
    result = cli("generate", folder, "--prompt", "Hi", "--new-tokens", 2, "--on", "cpu")
    assert (result.status, "unpacked for the merge" in said(result)) == (0, True)


def test_the_hint_for_another_quantized_base_can_be_followed(cli, base, tmp_path):
    live = tune(pretrained(base), folder := tmp_path / "adapter")
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})
    with pytest.raises(InputError, match="is quantized") as caught:
        shardwise.generate(folder, "Hi", on="cpu")
    places = {"MERGED": tmp_path / "merged", "MODEL": save(tmp_path / "plain")}
    assert cli(*(places.get(word, word) for word in shlex.split(caught.value.hint.split("`")[1])[1:])).status == 0
    torch.testing.assert_close(logits(pretrained(places["MERGED"])), logits(live), atol=1e-4, rtol=0)


def test_trainers_sharded_checkpoint_is_read(llama, tmp_path):
    step = tmp_path / "checkpoint-5"
    dcp.save({"model": llama.state_dict()}, checkpoint_id=step / "pytorch_model_fsdp_0")
    dcp.save(
        {"optimizer": {"state": {"lm_head.weight": {"exp_avg": torch.ones(3)}}}}, checkpoint_id=step / "optimizer_0"
    )
    (step / "trainer_state.json").write_text('{"global_step": 5}')
    for name in ("scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({}, step / name)
    found = checkpoint.inspect(step)
    assert (found.ok, found.step, found.parameters, found.optimizer_bytes) == (True, 5, llama.num_parameters(), 12)
    assert checkpoint.verify(step).ok
    llama.config.save_pretrained(step)
    assert_like(llama, step, tmp_path / "out")
    assert same_state(pretrained(tmp_path / "out").state_dict(), llama.state_dict())
    with pytest.raises(InputError, match="holds no weights") as caught:
        checkpoint.inspect(tmp_path)
    assert "checkpoint-5" in caught.value.hint


def test_trainers_sharded_adapter_is_read(base, tmp_path):
    live = tune(pretrained(base), step := tmp_path / "checkpoint-5")
    (step / FILE).unlink()
    dcp.save({"model": peft.get_peft_model_state_dict(live)}, checkpoint_id=step / "pytorch_model_fsdp_0")
    assert_like(live, step, tmp_path / "out")


def test_deepspeeds_shards_are_named(tmp_path):
    (tmp_path / "global_step5").mkdir()
    torch.save({}, tmp_path / "global_step5" / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    with pytest.raises(InputError, match="DeepSpeed's shards") as caught:
        checkpoint.inspect(tmp_path)
    assert "zero_to_fp32.py" in caught.value.hint


def test_a_config_with_an_infinite_float_is_taken(cli, tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 16}
    model = tiny.build(sizes | {"model_type": "mamba2", "state_size": 4, "n_groups": 1, "chunk_size": 8})
    model.save_pretrained(folder := tmp_path / "mamba")
    assert json.loads((folder / "config.json").read_text())["time_step_limit"] == [0.0, {"__float__": "Infinity"}]
    result = cli("estimate", folder, "--task", "forward", "--seq", 8, "--on", "cpu", "--json")
    assert (result.status, result.json["parameters"]) == (0, model.num_parameters())
    assert_like(model, folder, tmp_path / "out")
    assert pretrained(tmp_path / "out").config.time_step_limit[1] == float("inf")


def test_a_merge_onto_16_bit_weights_is_exact_in_fp32(base, tmp_path):
    pretrained(base).bfloat16().save_pretrained(base)
    live = tune(pretrained(base).float(), tmp_path / "adapter", target_modules="all-linear")
    checkpoint.convert(tmp_path / "adapter", tmp_path / "out", dtype="fp32")
    loaded = [shardwise.load(tmp_path / "adapter", SHORT, on, dtype="float32")[0] for on in ("cpu", "cpu:600KiB,disk")]
    for model in (pretrained(tmp_path / "out"), *loaded):
        torch.testing.assert_close(logits(model), logits(live), atol=1e-4, rtol=0)


def test_an_adapter_on_an_adapter_is_merged_with_both(base, tmp_path):
    lower = tune(pretrained(base), tmp_path / "lower").merge_and_unload()
    live = tune(lower, tmp_path / "upper", target_modules=["q_proj", "o_proj"])
    edit_json(tmp_path / "upper/adapter_config.json", base_model_name_or_path=str(tmp_path / "lower"))
    assert_like(live, tmp_path / "upper", tmp_path / "out")
    edit_json(tmp_path / "lower/adapter_config.json", base_model_name_or_path=str(tmp_path / "upper"))
    with pytest.raises(InputError, match="is its own base"):
        checkpoint.convert(tmp_path / "upper", tmp_path / "loop")
