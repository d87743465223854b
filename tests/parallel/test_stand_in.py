"""The engine and generation on a stand-in for a GPU, which catches mixed devices and counts the host's waits."""

import pytest
import torch

from shardwise.engine.build import build_engine
from shardwise.engine.next_token import NextTokenLoss
from shardwise.inference.decoding import Decoder
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.spec.commands.generation import Decoding
from shardwise.spec.errors import InputError
from shardwise.spec.workload import Lora
from tests import stand_in
from tests.parallel.reference import LLAMA, TIED, TUNING, Case, batch
from tests.parallel.test_families import CONFIGS
from tests.tiny import build

SHORT = {**TIED, "num_hidden_layers": 2}
ALONE = {
    "plain": Case({"batch": 4}, SHORT, {"optimizer_impl": "loop"}),
    "fused, sdpa": Case({"batch": 8}, SHORT, {"attention": "sdpa"}),
    "chunked, recomputed": Case({"batch": 8, "loss": "chunked", "recompute": "full"}, SHORT),
    "bf16-master": Case({"batch": 4}, SHORT, {"precision": "bf16-master"}),
    "fp16-true": Case({"batch": 8}, SHORT, {"precision": "fp16-true"}, TUNING.replace(loss_scale=8)),
    "lora": Case({"batch": 8}, SHORT, {"lora": Lora(rank=2)}),
    "gpt2": Case({"batch": 8}, CONFIGS["gpt2"]),
    "router loss": Case({"batch": 4}, CONFIGS["mixtral"]),
}
SPLIT = {
    "ddp": Case({"dp": 2}, SHORT),
    "zero-1": Case({"dp": 2, "shard": "optimizer", "batch": 4}, SHORT),
    "tp, sp, chunked": Case({"tp": 2, "sequence_parallel": True, "loss": "chunked", "batch": 8}, SHORT),
    "pp": Case({"pp": 2, "batch": 4}, SHORT),
    "cp": Case({"cp": 2, "batch": 8}, SHORT, {"attention": "sdpa"}),
    "ep": Case({"dp": 2, "ep": 2, "batch": 4}, CONFIGS["mixtral"]),
}
CASES = ALONE | SPLIT
ONE, TWO = LaunchConfig(isolate=True, threads=1), LaunchConfig(count=2, threads=1)
NEW_TOKENS = 5


def one_step(setup, device, objective=NextTokenLoss):
    """A step's loss and norm, the loss after it, and the host's reads in the step."""
    engine = build_engine(setup, device, objective)
    stand_in.host_reads.clear()
    result = engine.step(batch(0))
    reads = stand_in.host_reads.copy()
    return (result.loss, result.grad_norm, engine.evaluate(batch(1, rows=2)).loss), reads


def on_both(rank, setups):
    devices = stand_in.stand_in_device(), rank.device
    return {name: [one_step(setup, device) for device in devices] for name, setup in setups.items()}


@pytest.fixture(scope="module")
def steps():
    alone = launch(on_both, {name: case.setup() for name, case in ALONE.items()}, ranks=ONE)
    split = launch(on_both, {name: case.setup() for name, case in SPLIT.items()}, ranks=TWO)
    return {name: [each[name] for each in ranks] for ranks in (alone, split) for name in ranks[0]}


def own_reads(reads):
    return {file: count for (package, file), count in reads.items() if package not in ("transformers", "peft")}


@pytest.mark.parametrize("name", CASES)
def test_a_step_mixes_no_devices_and_waits_only_for_its_loss_and_norm(name, steps):
    for (figures, reads), (on_cpu, _) in steps[name]:
        assert figures == pytest.approx(on_cpu, rel=1e-3)
        sizes = {"expert_parallel.py": 2} if name == "ep" else {}  # of each block's all-to-all
        assert own_reads(reads) == {"engine.py": 2} | sizes


def test_planted_faults_are_caught():
    class ReadsEachLoss(NextTokenLoss):
        def loss(self, model, micro_batch):
            loss = super().loss(model, micro_batch)
            assert loss.item() > 0
            return loss

    class LeavesTargetsInRam(NextTokenLoss):
        def skip_padding(self):
            pass

        def loss(self, model, micro_batch):
            logits = model(input_ids=micro_batch.inputs).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), micro_batch.targets.flatten().cpu())

    def work(rank, setup):
        device = stand_in.stand_in_device()
        with pytest.raises(RuntimeError, match="expected all tensors to be on the same device"):
            one_step(setup, device, LeavesTargetsInRam)
        return one_step(setup, device, ReadsEachLoss)[1]

    [reads] = launch(work, ALONE["plain"].setup(), ranks=ONE)
    assert own_reads(reads) == {"engine.py": 2, "test_stand_in.py": 2}


def generated(rank, configs):
    found = []
    for config in configs:
        for device in (stand_in.stand_in_device(), rank.device):
            model = build(config).eval().to(device)
            model.generation_config.eos_token_id = None
            stand_in.host_reads.clear()
            decoded = Decoder(model, None, Decoding(temperature=0), NEW_TOKENS).run([[5, 6, 7, 8], [9, 10]])
            found.append(([each.token_ids for each in decoded.completions], stand_in.host_reads.copy()))
    return found


def test_generating_a_padded_batch_mixes_no_devices_and_adds_no_wait_to_those_of_transformers():
    experts = {**CONFIGS["mixtral"], "output_router_logits": False}
    [found] = launch(generated, [LLAMA, CONFIGS["gpt2"], experts], ranks=ONE)
    for (tokens, reads), (tokens_on_cpu, _) in zip(found[::2], found[1::2], strict=True):
        assert tokens == tokens_on_cpu and len(tokens[0]) == NEW_TOKENS
        assert own_reads(reads) == {}
        assert NEW_TOKENS <= sum(reads.values()) <= 5 * NEW_TOKENS, reads


def on_unequal_cards(rank, fresh, dropping):
    device = stand_in.stand_in_device()
    stand_in.card.multi_processor_count = (82, 128)[rank.index]
    tables = [build_engine(setup, device).model.state_dict() for setup in fresh]
    shared, by_sequence = dropping
    with pytest.raises(InputError, match="unequal cards") as caught:
        build_engine(shared, device)
    assert "--sequence-parallel" in caught.value.hint
    build_engine(by_sequence, device)
    return [{name: value.cpu() for name, value in table.items() if not value.is_meta} for table in tables]


def test_unequal_cards_start_from_equal_weights_and_share_no_dropout():
    fresh = [Case(layout, SHORT).setup(weights="random") for layout in ({"dp": 2}, {"pp": 2})]
    config = {**CONFIGS["starcoder2"], "residual_dropout": 0.1}
    dropping = [Case({"tp": 2, "sequence_parallel": on}, config).setup() for on in (False, True)]
    (replica, first_stage), (other_replica, last_stage) = launch(on_unequal_cards, fresh, dropping, ranks=TWO)
    assert all(torch.equal(value, other_replica[name]) for name, value in replica.items())
    assert torch.equal(first_stage["model.embed_tokens.weight"], last_stage["lm_head.weight"])
