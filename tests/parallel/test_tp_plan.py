"""transformers' plan is followed or refused, and what the engine cuts is what the estimate divides."""

import random
from math import prod
from types import SimpleNamespace

import pytest
import torch

from shardwise.modeling.skeleton import skeleton_for
from shardwise.modeling.structure import ModelStructure
from shardwise.models.read import model_from_config
from shardwise.parallel.mesh import Axis
from shardwise.parallel.param_shard import ParamShard, region
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.spec.errors import InputError
from shardwise.spec.layout import Layout
from shardwise.spec.workload import Workload
from tests.cost.cases import predicted
from tests.parallel.test_families import CASES, CONFIGS

WORKLOAD = Workload(task="train", seq=12, precision="fp32", attention="eager")
ALLOWED = [name for name in CONFIGS if f"{name}: tp" in CASES]


def first_of_two(config, changes=None):
    """The shapes of the first rank's parameters, and of the whole model's."""
    described = model_from_config(config)
    model = skeleton_for(described, WORKLOAD, None, dtype=torch.float32)
    if changes:
        model.config.base_model_tp_plan = model.config.base_model_tp_plan | changes
    split = TensorParallel(Axis(0, 2), sequence_parallel=False)
    dims = split.apply(ModelStructure(model, described.shape), described.shape).dims
    return {
        name: tuple(-(-size // 2) if dim == dims.get(id(weight)) else size for dim, size in enumerate(weight.shape))
        for name, weight in model.named_parameters()
    }


@pytest.mark.parametrize("name", ALLOWED)
def test_a_rank_holds_the_weights_that_the_estimate_counts(name):
    held = 4 * sum(map(prod, first_of_two(CONFIGS[name]).values()))
    [device] = predicted(CONFIGS[name], WORKLOAD, Layout(tp=2), "2xcpu:1GiB").devices
    assert device.state["weights"] == held


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.*.mlp.up_proj": "diagonal"}, "style diagonal for layers.*.mlp.up_proj"),
        ({"layers.*.mlp.absent": "diagonal"}, "style diagonal"),
        ({"norm": "colwise"}, "style colwise for norm"),
        ({"norm": "embedding_rowwise"}, "style embedding_rowwise for norm"),
        ({"layers.*.mlp.up_proj": "colwise_gather_output"}, "gathers at layers.*.mlp.up_proj"),
        ({"layers.*.mlp.up_proj": "rowwise"}, "differ on how LlamaDecoderLayer divides up_proj"),
        ({"layers.*.self_attn.k_proj": "replicated_with_grad_allreduce"}, "differ on .* k_proj"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        first_of_two(CONFIGS["llama"], changes)


def test_the_ranks_pieces_make_up_a_packed_weight():
    rng = random.Random(0)
    for _ in range(100):
        tp, dp, dim = rng.randint(1, 3), rng.randint(1, 5), rng.randrange(3)
        sections = tuple(tp * rng.randint(1, 3) for _ in range(rng.randint(1, 4)))
        shape = [rng.randint(1, 4) for _ in range(3)]
        shape[dim] = sum(sections)
        whole = torch.arange(prod(shape)).view(shape)
        seen = torch.zeros_like(whole)
        for index in range(tp):
            held = torch.cat([section.chunk(tp, dim)[index] for section in whole.split(sections, dim)], dim)
            shard = ParamShard(name="w", shape=whole.shape, held=held, split_dim=dim, split_sections=sections)
            for replica in range(dp):
                mesh = SimpleNamespace(dense=SimpleNamespace(split=Axis(index, tp), shard=Axis(replica, dp)))
                for piece, start in shard.pieces(held[mesh.dense.shard.part(len(held))], mesh, by_rows=True):
                    assert torch.equal(piece, whole[region(start, piece)])
                    seen[region(start, piece)] += 1
        assert seen.eq(1).all()
