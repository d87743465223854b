"""A model that is steered to a GPU's kernels, run on the CPU against the plain one."""

import copy

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise.modeling import compat
from shardwise.modeling.kernels import choose_kernels
from shardwise.spec.hardware import Cluster
from shardwise.spec.workload import Workload
from tests.cost.cases import predicted
from tests.inference.folders import FAMILIES, SHORT, logits_of, save
from tests.tiny import TINY_LLAMA, build

IDS = torch.randint(3, 256, (3, 9), generator=torch.Generator().manual_seed(0))


def steered(model, target, **fields):
    choose_kernels(twin := copy.deepcopy(model), Workload(seq=9, **fields), target)
    return twin


@pytest.fixture
def sdpa_calls(monkeypatch):
    """Each call's query heads, key heads, and whether cuDNN was allowed."""
    calls, real = [], F.scaled_dot_product_attention

    def watched(query, key, *args, **options):
        calls.append((query.shape[1], key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return real(query, key, *args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return calls


@pytest.mark.parametrize("padded", [False, True])
def test_without_flash_no_grouped_queries_reach_sdpa_and_no_logit_changes(sdpa_calls, padded):
    mask = torch.ones_like(IDS)
    mask[0, : 4 * padded] = 0
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    plain = build().eval()
    found = steered(plain, "turing", task="generate", precision="fp32").generate(IDS, attention_mask=mask, **options)
    assert {call[:2] for call in sdpa_calls} == {(4, 4), (2, 2)}  # repeated for the prompt, and folded for a token
    expected = plain.generate(IDS, attention_mask=mask, **options)
    assert padded or sdpa_calls[-1][:2] == (4, 2)  # another model is left alone
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=1e-5)


def test_repeated_keys_give_the_same_gradients():
    models = [plain := build(), steered(plain, "turing", task="train", precision="fp32")]
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in models))


@pytest.mark.parametrize(("stack", "allowed"), [("shardwise", False), ("transformers", True)])
def test_a_model_loaded_for_an_h100_generates_without_cudnn(tmp_path, monkeypatch, sdpa_calls, stack, allowed):
    monkeypatch.setattr(Cluster, "target", "hopper", raising=False)
    model, _ = shardwise.load(save(tmp_path), SHORT.replace(stack=stack, precision="bf16"), "cpu")
    logits_of(model)
    assert {call[2] for call in sdpa_calls} == {allowed}
    with pytest.raises(IndexError):
        model(torch.tensor([[10_000]]))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_experts_are_copied_only_while_the_copies_are_small(monkeypatch):
    plain, used, real = build(FAMILIES["mixtral"]).eval(), [], compat.experts_function
    model = steered(plain, "ada", task="generate", precision="fp32")
    model.set_experts_implementation("batched_mm")  # as transformers 5.17 does for decoding
    monkeypatch.setattr(compat, "experts_function", lambda name: used.append(name) or real(name))
    monkeypatch.setattr("shardwise.spec.kernel_choice.MAX_COPIED_EXPERT_BYTES", 2 * 2 * 3 * 64 * 128 * 4)
    for tokens, expected in ((2, "batched_mm"), (3, "grouped_mm")):
        with torch.no_grad():
            torch.testing.assert_close(model(IDS[:tokens, :1]).logits, plain(IDS[:tokens, :1]).logits)
        assert used[-1] == expected


@pytest.mark.parametrize(("stack", "dtype"), [("shardwise", torch.bfloat16), ("transformers", torch.float32)])
def test_experts_follow_autocast_and_keep_fp32_gradients(monkeypatch, stack, dtype):
    plain, seen, real = build(FAMILIES["mixtral"], num_experts_per_tok=4), set(), F.grouped_mm
    plain(IDS, labels=IDS).loss.backward()
    model = steered(plain, "ampere", task="train", precision="bf16-mixed", stack=stack)
    monkeypatch.setattr(F, "grouped_mm", lambda rows, *args, **kw: seen.add(rows.dtype) or real(rows, *args, **kw))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    found, exact = (each.model.layers[0].mlp.experts.down_proj.grad for each in (model, plain))
    assert seen == {dtype} and found.dtype == torch.float32
    assert (found - exact).norm() < 0.05 * exact.norm()


@pytest.mark.pinned
def test_a_padded_batch_takes_the_memory_that_is_predicted():
    from shardwise.meter.memory import MemoryMeter, reference_kernels
    from shardwise.spec.layout import Layout

    ids = torch.randint(3, 256, (4, 300))
    mask = torch.ones_like(ids)
    mask[1, :100] = 0
    with reference_kernels():
        model = build().eval()
        with MemoryMeter("cpu", holding=model) as meter:
            model.generate(ids, attention_mask=mask, max_new_tokens=2, min_new_tokens=2)
    workload = Workload(task="generate", seq=300, new_tokens=2, precision="fp32")
    even, padded = (
        predicted(TINY_LLAMA, workload.replace(padded=p), Layout(batch=4)).peak_bytes for p in (False, True)
    )
    assert padded == pytest.approx(meter.peak_bytes, rel=0.01) and even < 0.9 * padded


def test_generate_plans_for_padding_where_prompts_differ(tmp_path):
    folder, settings = save(tmp_path), shardwise.Settings(new_tokens=2)
    for prompts, padded in (([[5, 6, 7], [8]], True), ([[5, 6], [7, 8]], False)):
        assert shardwise.generate(folder, prompts, settings, "cpu").prediction.workload.padded == padded
