"""The lean layers give plain peft's gradients, and take the memory that is predicted."""

import copy
import random

import numpy as np
import peft
import pytest
import torch

from shardwise.cost.profile import profile_of
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.engine.micro_batches import Batch
from shardwise.meter.memory import MemoryMeter, reference_kernels
from shardwise.modeling.lora import stored_name, unadaptable
from shardwise.modeling.structure import ModelStructure
from shardwise.models.read import model_from_config
from shardwise.parallel.activation_offload import offload_activations
from shardwise.spec.engine import MLP_TILE_ROWS
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Lora, Workload
from tests.cost.cases import draw_config, predicted
from tests.parallel.reference import LLAMA, SEQ, TIED, Case, batch, error, plain_model, run_cases
from tests.parallel.test_families import CONFIGS

CPU = torch.device("cpu")


def engine_of(case, device=CPU):
    """An engine whose adapters and norms are off their starting values, at which a wrong gradient could hide."""
    engine, generator = build_engine(case.setup(), device), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in engine.model.named_parameters():
            if "lora_B" in name or ("norm" in name and weight.ndim == 1):
                weight.add_(0.1 * torch.randn(weight.shape, generator=generator).to(device))
    return engine


def plain_gradients(case, weights, rows, seed=None):
    model = plain_model(case)
    if lora := case.workload.get("lora"):
        targets = list(lora.targets) or "all-linear"
        options = {"lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "exclude_modules": unadaptable(model)}
        peft.get_peft_model(model, peft.LoraConfig(r=lora.rank, target_modules=targets, **options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(weights[stored_name(name)])
    if seed is not None:
        torch.manual_seed(seed)
    model(input_ids=rows.input_ids, labels=rows.labels, use_cache=False).loss.backward()
    return {stored_name(name): weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def gradient_error(case, engine=None):
    engine, rows = engine or engine_of(case), batch(0)
    engine.backward(Batch(rows.input_ids, rows.input_ids))
    return error(engine.gather("gradients"), plain_gradients(case, engine.gather(), Batch(*[rows.input_ids] * 2)))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setitem(MLP_TILE_ROWS, "cpu", 37)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_has_the_gradients_of_plain_peft(family):
    case = Case({"batch": 8, "recompute": 1}, CONFIGS[family], {"lora": Lora(rank=4, alpha=6)})
    assert gradient_error(case) < 2e-5


@pytest.mark.parametrize(
    "family", ["llama", "gemma3_text", "gemma4_text", "olmo2", "phi3", "qwen3_5_text", "llama4_text"]
)
def test_norms_and_gates_that_are_trained_have_the_stock_gradients(family):
    assert gradient_error(Case({"batch": 8}, CONFIGS[family])) < 1e-5


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("targets", [("q_proj",), ("up_proj",), ("gate_proj",), ("down_proj",), ("lm_head", "v_proj")])
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_any_targets_have_peft_s_gradients(targets, recompute):
    case = Case({"batch": 8, "recompute": recompute}, LLAMA, {"lora": Lora(rank=4, targets=targets)})
    assert gradient_error(case) < 1e-5


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "bf16-master", "fp16-true"])
def test_sixteen_bits_lose_no_more_than_under_stock_code(precision):
    errors = {}
    for stack in ("shardwise", "transformers"):
        workload = {"lora": Lora(rank=4), "precision": precision, "stack": stack}
        case = Case({"batch": 8, "recompute": 2}, TIED, workload)
        errors[stack] = gradient_error(case.__class__(**vars(case) | {"tuning": case.tuning.replace(loss_scale=64)}))
    assert errors["shardwise"] < 2 * errors["transformers"] < 0.1


def test_dropout_draws_peft_s_masks():
    case = Case({"batch": 8}, LLAMA, {"lora": Lora(rank=4, dropout=0.3)})
    engine, rows = engine_of(case), batch(0)
    torch.manual_seed(5)
    engine.model(input_ids=rows.input_ids, labels=rows.labels, use_cache=False).loss.backward()
    ours = {stored_name(name): weight.grad for name, weight in engine.model.named_parameters() if weight.requires_grad}
    assert error(ours, plain_gradients(case, engine.gather(), rows, seed=5)) < 1e-5


@pytest.mark.usefixtures("small_tiles")
def test_tiles_drop_the_same_activations_in_both_passes():
    """The loss under one draw is a plain function of the weights, so its slope checks the gradient."""
    engine, ids = (
        engine_of(Case({"batch": 8, "recompute": "full"}, LLAMA, {"lora": Lora(rank=4, dropout=0.5)})),
        batch(0)[0],
    )

    def loss():
        torch.manual_seed(3)
        return engine.model(input_ids=ids, labels=ids, use_cache=False).loss

    loss().backward()
    trained = [weight for name, weight in engine.model.named_parameters() if weight.requires_grad and ".mlp." in name]
    norm, step, ends = torch.cat([weight.grad.flatten() for weight in trained]).norm().item(), 0.01, []
    for move in (step, -2 * step):
        for weight in trained:
            weight.data.add_(weight.grad, alpha=move / norm)
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / (2 * step) == pytest.approx(norm, rel=0.02)


def test_adapters_can_still_be_switched_off():
    case = Case({"batch": 8}, LLAMA, {"lora": Lora(rank=4)})
    engine, ids = build_engine(case.setup(), CPU), batch(0)[0]
    for module in engine.model.modules():
        if hasattr(module, "lora_B"):
            torch.nn.init.normal_(module.lora_B["default"].weight)
            module.enable_adapters(False)
    torch.testing.assert_close(copy.deepcopy(engine.model)(ids).logits, plain_model(case)(ids).logits)


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_qlora_in_sixteen_bits_has_the_gradients_of_peft_s_own_preparation(quantize, small_tiles):
    found = []
    for stack in ("shardwise", "transformers"):
        workload = {"lora": Lora(rank=4), "precision": "bf16-true", "quantize": quantize, "stack": stack}
        engine = engine_of(Case({"batch": 8, "recompute": 2}, LLAMA | {"hidden_size": 64}, workload))
        engine.backward(batch(0))
        found.append((engine.gather("gradients"), engine.model.model.norm.weight.dtype))
    assert [dtype for _, dtype in found] == [torch.bfloat16, torch.float32]
    assert error(found[0][0], found[1][0]) < 0.05


def test_qlora_under_fsdp_learns_as_on_one_rank():
    cases = {}
    for precision, stack in (("fp32", "shardwise"), ("bf16-mixed", "shardwise"), ("fp32", "transformers")):
        workload = {"lora": Lora(rank=4), "quantize": "nf4", "precision": precision, "stack": stack}
        for name, layout in (("one", {"batch": 4}), ("fsdp", {"dp": 2, "batch": 4, "shard": "full", "recompute": 2})):
            cases[precision, stack, name] = Case(layout, TIED, workload, steps=3)
    traces = run_cases(cases)
    for precision, stack, _ in cases:
        one, sharded = (traces[precision, stack, name][0] for name in ("one", "fsdp"))
        assert error(sharded.gradients, one.gradients) < (1e-5 if precision == "fp32" else 0.02)
        assert sharded.losses == pytest.approx(one.losses, abs=1e-4 if precision == "fp32" else 0.02)
        packed = "model.layers.1.mlp.up_proj.weight"
        assert torch.equal(sharded.weights[packed].view(torch.uint8), one.weights[packed].flatten())


def outside_torch(like):
    """Memory that torch's allocator does not count, as a GPU's does not count RAM."""
    return torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype).view(like.shape)


def test_offloaded_inputs_give_the_same_gradients():
    case = Case({"batch": 4, "recompute": 3}, LLAMA, {"lora": Lora(rank=4)})
    engine = engine_of(case)
    offload_activations(ModelStructure(engine.model, None), case.setup().layout, outside_torch)
    assert gradient_error(case, engine) < 1e-5


def peak(config, workload, layout):
    engine = build_engine(EngineConfig(model=model_from_config(config), workload=workload, layout=layout), CPU)
    if layout.offload:
        offload_activations(ModelStructure(engine.model, None), layout, outside_torch)
    ids = torch.randint(3, 100, (layout.global_batch, workload.seq), generator=torch.Generator().manual_seed(0))
    with reference_kernels():
        engine.step(Batch(ids[:, :SEQ]))
        with MemoryMeter(CPU, holding=(engine, ids)) as meter:
            engine.step(Batch(ids))
    return meter.peak_bytes


def draw_lean(family, rng):
    lora = (
        Lora(rank=rng.choice([4, 16]), dropout=rng.choice([0, 0, 0.1]) * ("moe" not in family))
        if rng.random() < 0.7
        else None
    )
    precision = rng.choice(["fp32", "bf16-true", "bf16-mixed"])
    workload = Workload(task="train", seq=rng.choice([33, 64, 100]), precision=precision, lora=lora)
    layout = Layout(
        batch=rng.choice([1, 2]), recompute=rng.choice(["none", "full"]), loss=rng.choice(["plain", "chunked"])
    )
    return draw_config(family, rng), workload, layout


@pytest.mark.pinned
@pytest.mark.usefixtures("small_tiles")
def test_drawn_cases_match_the_allocator():
    families = ["llama", "llama", "qwen3", "qwen2", "mistral", "gemma3_text", "phi3", "olmo2", "gpt2", "qwen3_moe"]
    cases = [draw_lean(family, random.Random(f"lean {seed}")) for seed, family in enumerate(families * 2)]
    errors = [abs(predicted(*case).peak_bytes / peak(*case) - 1) for case in cases]
    assert max(errors) < 0.01


@pytest.mark.pinned
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("offload", [(), ("activations",)])
def test_qlora_and_offloading_match_the_allocator(monkeypatch, offload):
    """On a CPU the prediction offloads nothing, so it is told to, as the run is."""
    monkeypatch.setattr(
        "shardwise.cost.profile.profile_of",
        lambda shape, config, blocks: profile_of(shape, config._replace(offloads_inputs=bool(offload)), blocks),
    )
    config = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 5}
    workload = Workload(task="train", seq=128, precision="bf16-true", lora=Lora(rank=4), quantize="nf4")
    case = config, workload, Layout(batch=4, recompute="full", loss="chunked", offload=offload)
    assert predicted(*case).peak_bytes == pytest.approx(peak(*case), rel=0.01)


def test_lean_layers_compile():
    case = Case({"batch": 8, "recompute": 1}, LLAMA | {"num_hidden_layers": 2}, {"lora": Lora(rank=4)})
    engine = engine_of(case)
    for block in engine.model.model.layers:
        block.compile(backend="aot_eager")
    assert gradient_error(case, engine) < 1e-5


@pytest.mark.gpu
def test_inputs_that_move_on_their_own_stream_give_the_same_gradients():
    found = []
    for offload in ((), ("activations",)):
        case = Case({"batch": 4, "recompute": "full", "offload": offload}, LLAMA, {"lora": Lora(rank=4)})
        engine = engine_of(case, torch.device("cuda"))
        engine.backward(batch(0))
        found.append(engine.gather("gradients"))
    assert error(*found) < 1e-5
