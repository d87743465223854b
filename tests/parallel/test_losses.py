import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from shardwise.engine.losses import Chunking, chunked_cross_entropy
from shardwise.meter.memory import MemoryMeter


def operands(rows, vocab, width=8, device="cpu"):
    torch.manual_seed(0)
    shapes = (rows, width), (vocab, width), (vocab,)
    targets = torch.randint(0, vocab, (rows,), device=device)
    targets[1::3] = -100
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes], targets


def plain(tensors, targets, how):
    logits = functional.linear(*tensors).float() / how.logit_divisor
    if how.softcap:
        logits = (logits / how.softcap).tanh() * how.softcap
    return functional.cross_entropy(logits, targets, reduction="sum") * how.scale


@given(
    st.integers(1, 20),
    st.builds(
        Chunking,
        rows=st.integers(1, 25),
        scale=st.sampled_from([1.0, 0.01]),
        logit_divisor=st.sampled_from([1.0, 3.0]),
        softcap=st.sampled_from([None, 2.0]),
        defer=st.booleans(),
    ),
)
def test_equals_the_whole_loss(rows, how):
    tensors, targets = operands(rows, 11)
    ours, theirs = chunked_cross_entropy(*tensors, targets, how), plain(tensors, targets, how)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(7 * ours, tensors), torch.autograd.grad(7 * theirs, tensors))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_gradients_survive_autocast_when_the_loss_is_scaled(device, dtype):
    tensors, targets = operands(20, 11, device=device)
    how = Chunking(rows=8, scale=2**-26)
    with torch.autocast(device, dtype):
        ours = chunked_cross_entropy(*tensors, targets, how)
    theirs = torch.autograd.grad(2**26 * plain(tensors, targets, how), tensors)
    torch.testing.assert_close(torch.autograd.grad(2**26 * ours, tensors), theirs, atol=0.1, rtol=0.05)


def test_never_holds_all_logits():
    rows, vocab = 1024, 2048
    tensors, targets = operands(rows, vocab)
    with MemoryMeter("cpu") as meter:
        chunked_cross_entropy(*tensors, targets, Chunking(rows=64)).backward()
    assert meter.peak_bytes < rows * vocab * 4 / 8
