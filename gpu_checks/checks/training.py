"""Trains experts, and runs the engine's FSDP2 on one rank, also from RAM, beside a plain fp32 loop on the CPU."""

from contextlib import ExitStack
from unittest import mock

from torch.distributed.fsdp import FSDPModule

from gpu_checks import card
from gpu_checks.findings import finding
from shardwise.engine.build import EngineConfig, build_engine
from shardwise.launcher.launch import LaunchConfig, Rank, launch
from shardwise.spec.sharding import Sharding
from tests.parallel.reference import LLAMA, Case, Trace, assert_matches, drive, error, expected

EXPERTS = LLAMA | {"model_type": "mixtral", "num_local_experts": 4}
# As in tests/parallel. Under 16 bits a router settles near ties otherwise, which moves those tokens' whole gradients.
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05, "bf16 experts": 0.15}
ZERO_2, ZERO_3 = Sharding(shards_weights=True), Sharding(shards_weights=True, reshards_after_forward=True)


def case(config: dict[str, object], precision: str, **layout: object) -> Case:
    return Case({"batch": 4, **layout}, config, {"precision": precision, "attention": "sdpa"}, steps=3)


CASES = {
    "FSDP2": (case(LLAMA, "fp32"), ZERO_3),
    "FSDP2 in bf16, recomputed and chunked": (case(LLAMA, "bf16-mixed", recompute="full", loss="chunked"), ZERO_3),
    "FSDP2 without resharding": (case(LLAMA, "bf16-master"), ZERO_2),
    "the optimizer in RAM": (case(LLAMA, "fp32", offload=("optimizer",)), None),
    "weights in RAM, in bf16": (case(LLAMA, "bf16-mixed", offload=("weights",), recompute="full"), None),
    "experts": (case(EXPERTS, "fp32"), None),
    "experts under autocast": (case(EXPERTS, "bf16-mixed"), None),
    "experts in bf16": (case(EXPERTS, "bf16-true"), None),
    "experts under FSDP2": (case(EXPERTS, "bf16-mixed"), ZERO_3),
}


def train(rank: Rank, setup: EngineConfig, steps: int, sharding: Sharding | None) -> Trace:
    with ExitStack() as stack:
        if sharding:  # the engine leaves FSDP out where there is nobody to share with
            stack.enter_context(mock.patch("shardwise.engine.build.sharding_of", return_value=sharding))
        engine = build_engine(setup, rank.device)
        uses_fsdp = bool(sharding) or setup.layout.offloads_state
        assert any(isinstance(module, FSDPModule) for module in engine.model.modules()) == uses_fsdp
        trace: Trace = drive(engine, steps)
        return trace


def judge(rank: Rank, jobs: dict[str, tuple[EngineConfig, Trace]]) -> None:
    for name, (setup, reference) in jobs.items():
        with finding(name) as figures:
            described, sharding = CASES[name]
            trace = train(rank, setup, described.steps, sharding)
            kind = setup.workload.precision.partition("-")[0]
            tolerance = TOLERANCES[f"{kind} experts" if kind != "fp32" and described.config == EXPERTS else kind]
            figures |= {"gradient_error": error(trace.gradients, reference.gradients), "tolerance": tolerance}
            assert_matches([trace], reference, gradients=tolerance, figures=tolerance)


def main() -> None:
    jobs = {name: (described.setup(), expected(described)) for name, (described, _) in CASES.items()}
    launch(judge, jobs, ranks=LaunchConfig(kind=card.KIND, threads=1, isolate=True))


if __name__ == "__main__":
    main()
