"""LoRA targets against peft's own model: which layers they name, and what that costs."""

import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardwise.cost.profile import training_profile
from shardwise.models.read import model_from_config
from shardwise.search.validity.adapters import target_problems
from shardwise.spec.layout import Layout
from shardwise.spec.lora_targets import adaptable_layers
from shardwise.spec.workload import Lora, Workload
from tests.cost.cases import FAMILIES, draw_config, measured, predicted, real_model
from tests.tiny import TINY_LLAMA, write_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tuning(*targets, precision="fp32", **changes):
    return Workload(task="train", seq=32, precision=precision, lora=Lora(rank=4, targets=targets), **changes)


def trainable(config, workload):
    profile = training_profile(model_from_config(config).shape, workload, Layout(), "cpu")
    return sum(segment.trainable for segment in (profile.embedding, *profile.blocks, profile.head))


def pefts_count(config, workload):
    """Return peft's count of trainable parameters, or None if it refuses the targets."""
    try:
        with torch.device("meta"):
            return real_model(config, workload.replace(attention="eager"), Layout()).get_nb_trainable_parameters()[0]
    except ValueError:
        return None


@pytest.mark.pinned
@pytest.mark.parametrize("family", FAMILIES)
def test_drawn_targets_train_as_many_parameters_as_in_peft(family):
    rng = random.Random(family)
    config = draw_config(family, rng)
    model = model_from_config(config)
    names = [name for layer in adaptable_layers(model.shape) for name in layer]
    suffixes = [name.split(".", rng.randint(0, name.count(".")))[-1] for name in rng.sample(names, 6)]
    for targets in (names, suffixes[:1], suffixes[1:]):
        workload = tuning(*targets)
        ours = None if target_problems(model, workload) else trainable(config, workload)
        assert ours == pefts_count(config, workload), targets


@pytest.mark.parametrize(
    ("targets", "count"),
    [
        (["q_proj"], 4 * 4 * (64 + 64)),
        (["layers.0.self_attn.q_proj"], 4 * (64 + 64)),
        (["lm_head"], 4 * (64 + 256)),
        (["model.embed_tokens", "3.mlp.up_proj"], 4 * (256 + 64) + 4 * (64 + 128)),
    ],
)
def test_a_target_counts_for_the_layers_that_it_names(targets, count):
    assert trainable(TINY_LLAMA, tuning(*targets)) == pefts_count(TINY_LLAMA, tuning(*targets)) == count


REFUSED = {
    "nonsense.q_proj": ("llama", "such as model.layers.0.self_attn.q_proj"),
    "v_proj,layers.4.self_attn.q_proj": ("llama", "unknown LoRA target 'layers.4.self_attn.q_proj'"),
    "mlp.q_proj": ("llama", "unknown LoRA target 'mlp.q_proj'"),
    "attn.q_proj": ("llama", "unknown LoRA target 'attn.q_proj'"),
    "model.lm_head": ("llama", "such as lm_head"),
    "up_proj": ("mixtral", "unknown LoRA target 'up_proj'"),
    "w1": ("mixtral", "name both w1 and w3"),
}


@pytest.mark.parametrize("targets", REFUSED)
def test_a_target_that_peft_would_not_train_is_refused(cli, tmp_path, targets):
    family, words = REFUSED[targets]
    folder = write_config(tmp_path, model_type=family)
    result = cli("estimate", folder, "--task", "train", "--on", "a100", "--lora", 4, "--lora-targets", targets)
    assert (result.status, words in " ".join(result.err.split())) == (2, True), result.err


@pytest.mark.pinned
@pytest.mark.parametrize(
    ("targets", "precision", "recompute"),
    [
        (["lm_head"], "fp32", "none"),
        (["lm_head", "q_proj"], "bf16-true", "none"),
        (["lm_head", "embed_tokens"], "bf16-mixed", "none"),
        (["embed_tokens"], "bf16-true", "full"),
        (["layers.2.self_attn.q_proj"], "fp32", "none"),
        (["layers.1.mlp.down_proj"], "fp32", "full"),
    ],
)
def test_memory_and_flops_follow_the_targets(targets, precision, recompute):
    config, layout = TINY_LLAMA | {"vocab_size": 1000}, Layout(batch=2, recompute=recompute)
    workload = tuning(*targets, precision=precision, attention="eager", stack="transformers")
    prediction = predicted(config, workload, layout)
    assert prediction.peak_bytes == pytest.approx(measured(config, workload, layout).peak_bytes, rel=0.01)
    model, ids = real_model(config, workload, Layout()), torch.randint(3, 100, (1, 32))
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    assert prediction.flops_per_token == round(counter.get_total_flops() / 32)


def test_the_usual_targets_on_mixtral_train_attention_alone_and_say_so(cli, tmp_path):
    folder, flags = write_config(tmp_path, model_type="mixtral"), ("--on", "cpu", "--seq", 8, "--steps", 1, "--lora", 4)
    result = cli("measure", folder, *flags, "--lora-targets", "q_proj,gate_proj,up_proj,down_proj", "--json")
    assert "gate_proj,up_proj,down_proj train nothing, as in peft: these experts go by w1,w3,w2" in result.err
    assert result.json["runs"][0]["state"][0]["gradients"] == 4 * 4 * 4 * (64 + 64)
