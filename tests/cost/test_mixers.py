"""A block's mixer need not be attention."""

from shardwise import Settings, estimate
from shardwise.cost.replay.layers.linear import linear
from shardwise.cost.replay.layers.mixers import MIXERS, MixerCost
from shardwise.models.read import model_from_config
from shardwise.spec.shape import Linear, Mixer
from tests.tiny import TINY_LLAMA

HIDDEN, STATE_BYTES = TINY_LLAMA["hidden_size"], 1000


class Recurrent(Mixer, frozen=True, kw_only=True):
    projection: Linear = Linear(name="in_proj", inputs=HIDDEN, outputs=HIDDEN)

    def linears(self):
        return (self.projection,)

    def tp_sizes(self):
        return (("channels", HIDDEN),)


def test_a_recurrent_mixer_is_a_subclass_and_one_entry(monkeypatch):
    cost = MixerCost(lambda run, x, spec, _: (linear(run, x, spec.projection), None), lambda *_: STATE_BYTES)
    monkeypatch.setitem(MIXERS, Recurrent, cost)
    dense = model_from_config(TINY_LLAMA)
    first, *others = dense.shape.blocks
    hybrid = dense.replace(shape=dense.shape.replace(blocks=(*[first.replace(mixer=Recurrent())] * 3, others[-1])))

    generate = Settings(task="generate", seq=100, new_tokens=28)
    ours, theirs = (estimate(model, generate, "a100") for model in (hybrid, dense))
    assert ours.kv_cache_bytes == theirs.kv_cache_bytes // 4 + 3 * STATE_BYTES
    assert theirs.parameters - ours.parameters == 3 * (3 - 1) * HIDDEN**2  # q, o and the halves k and v, less one
    trained = estimate(hybrid, Settings(task="train", seq=128, precision="fp32"), "a100")
    assert trained.devices[0].state["weights"] == 4 * ours.parameters
