"""The emulation of CUDA's choices, against what a CPU build of torch knows of CUDA."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import shardwise
from shardwise import Settings
from shardwise.tracing.dispatch import cuda_rules, torch_private
from shardwise.tracing.dispatch.tracer import tracing

OPERATIONS = [
    lambda x: x.pow(2),
    lambda x: x.exp(),
    lambda x: x.sum(-1),
    lambda x: x.softmax(-1),
    lambda x: x.softmax(-1, dtype=torch.bfloat16),
    lambda x: x.mean(),
    lambda x: x.trace(),
    lambda x: F.layer_norm(x, (64,)),
    lambda x: F.silu(x),
    lambda x: torch.mm(x.float(), x.float()),
    lambda x: torch.addcmul(x, x.float(), x),
]


def test_types_under_autocast_are_those_of_torchs_own_cuda_rules():
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with FakeTensorMode():
            expected = [each(torch.empty(64, 64, dtype=torch.bfloat16, device="cuda")).dtype for each in OPERATIONS]
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
    with tracing("gpu"), torch.autocast("cpu"):
        assert [each(torch.empty(64, 64, dtype=torch.bfloat16)).dtype for each in OPERATIONS] == expected
    assert set(expected) == {torch.float32, torch.bfloat16}


@pytest.mark.pinned
def test_every_listed_operator_has_a_cuda_autocast_kernel():
    listed = cuda_rules.IN_FP32 | cuda_rules.TO_FP32 | cuda_rules.IN_HALF | cuda_rules.IN_WIDEST
    assert listed <= torch_private.operators_with("AutocastCUDA")


class Attend(torch.nn.Module):
    def forward(self, query, key, mask=None):
        return F.scaled_dot_product_attention(query, key, key, mask, dropout_p=0.1, enable_gqa=True)


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "masked", "on", "holds_scores"),
    [
        (torch.bfloat16, 2, False, "h100", False),  # flash
        (torch.bfloat16, 8, True, "h100", False),  # memory-efficient
        (torch.float32, 8, False, "h100", False),
        (torch.float32, 2, False, "h100", True),  # only the math kernel takes grouped queries in fp32
        (torch.bfloat16, 2, False, "cpu", True),  # the CPU's fused kernel has no dropout
    ],
)
def test_which_attention_holds_its_scores(dtype, kv_heads, masked, on, holds_scores):
    query, key = (torch.empty(1, heads, 2048, 16, dtype=dtype, device="meta") for heads in (8, kv_heads))
    mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta") if masked else None
    peak = shardwise.trace(Attend(), (query, key, mask), Settings(task="forward"), on).peak_bytes
    assert (peak > 8 * 2048**2 * 2) == holds_scores


def test_dropout_keeps_one_byte_an_element_on_a_gpu_and_four_on_a_cpu():
    kept = {}
    for kind in ("gpu", "cpu"):
        with tracing(kind) as tracer:
            source = torch.empty(10_000, requires_grad=True)
            output = F.dropout(source, 0.1)
            kept[kind] = tracer.allocations.live_bytes - source.nbytes - output.nbytes
    assert kept == {"gpu": 10_000, "cpu": 40_000}
