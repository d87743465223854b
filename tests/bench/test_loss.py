import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.bench.lm.loss import decoder_loss


@pytest.mark.parametrize("onednn", [False, *[True] * torch.backends.mkldnn.is_available()])
@settings(max_examples=20)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 300), st.sampled_from([1, 200]))
def test_loss_and_gradients_are_those_of_cross_entropy(onednn, batch, width, words, size):
    torch.manual_seed(0)
    decoder, hidden = nn.Linear(width, words), (size * torch.randn(batch, 5, width)).requires_grad_()
    targets, leaves = torch.randint(words, (batch, 5)), (hidden, decoder.weight, decoder.bias)
    logits = nn.functional.linear(*(leaf.double() for leaf in leaves))
    expected = nn.functional.cross_entropy(logits.transpose(1, 2), targets)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwise.bench.lm.loss._prefers_onednn", lambda: onednn)
        found = decoder_loss(decoder, hidden, targets)
        with torch.no_grad():
            assert decoder_loss(decoder, hidden, targets) == found
    assert found.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    for ours, theirs in zip(*(torch.autograd.grad(3 * loss, leaves) for loss in (found, expected)), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * size)
