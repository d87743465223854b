import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor.debug import CommDebugMode

from shardwise import InputError, gate
from shardwise.bench.tp import mlp
from shardwise.bench.tp.grids import Grid, choose_grids, dividing_flags, undivided
from shardwise.bench.tp.rank import run_rank
from shardwise.launcher.launch import LaunchConfig, launch
from shardwise.report.terminal import show
from shardwise.spec.commands.bench import MODES, TpBenchmark, TpResult
from shardwise.spec.documents import read_document
from shardwise.spec.errors import RunError

SMALL = ("--seq_len", 16, "--hid_dim", 64, "--num_steps", 3)
ROWS_BYTES, WEIGHT_BYTES = 8 * 16 * 64 * 4, 64 * 256 * 4  # of the whole input, and of one whole weight
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="describes a machine with no GPU")


@pytest.fixture(scope="module")
def saved(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("tp") / "run.json"
    result = cli("bench", "tp", "--on", "8xcpu", *SMALL, "-o", path, "--json")
    assert result.status == 0, result.err
    assert result.json == json.loads(path.read_text())
    return path


@pytest.fixture
def modes(saved):
    return json.loads(saved.read_text())["modes"]


@pytest.mark.parametrize(
    ("devices", "modes", "grids"),
    [
        (1, (), [("1d", (1,), 1)]),
        (3, (), [("1d", (2,), 1)]),
        (7, (), [("1d", (4,), 1), ("2d", (2, 2), 1)]),
        (27, (), [("1d", (8,), 1), ("2d", (2, 2), 2), ("2.5d", (2, 2, 2), 1), ("3d", (2, 2, 2), 1)]),
        (10, ("1d", "2d"), [("1d", (9,), 1), ("2d", (3, 3), 1)]),
        (16, ("2d", "2.5d"), [("2d", (4, 4), 1), ("2.5d", (4, 2, 2), 1)]),
        (27, ("2.5d", "3d"), [("2.5d", (3, 3, 3), 1), ("3d", (3, 3, 3), 1)]),
    ],
)
def test_grids_follow_the_devices(devices, modes, grids):
    assert choose_grids(devices, modes) == grids


@given(st.integers(8, 130), st.sets(st.sampled_from(MODES)), st.integers(1, 99), st.integers(1, 999))
def test_the_suggested_sizes_suit_every_grid(devices, modes, batch, hidden):
    grids = choose_grids(devices, tuple(modes))
    assert len({grid.ranks for grid in grids}) == 1
    assert grids[0].ranks <= devices
    words = dividing_flags(grids, TpBenchmark(batch=batch, hidden=hidden)).split()
    sizes = {"--bs": batch, "--hid-dim": hidden} | dict(zip(words[::2], words[1::2], strict=True))
    assert not any(undivided(grid, TpBenchmark(batch=sizes["--bs"], hidden=sizes["--hid-dim"])) for grid in grids)


def test_every_mode_is_checked_and_timed(modes):
    assert list(modes) == ["1d", "2d", "2.5d", "3d"]
    for mode in modes.values():
        (run,) = mode["runs"]
        assert 0 < mode["max_error"] <= 1e-5
        assert len(run["samples_seconds"]) == 3
        assert run["tokens_per_second"] == pytest.approx(8 * 16 / sorted(run["samples_seconds"])[1])
        assert 0 < mode["forward_seconds"] < max(run["samples_seconds"]) > mode["backward_seconds"] > 0
        assert run["peak_bytes"] == pytest.approx([mode["prediction"]["peak_bytes"]] * 8, rel=0.05)


def test_grids_keep_an_eighth_of_each_activation_and_1d_the_whole_input(modes):
    # The input, and four times as much both before and after GELU.
    kept = {name: mode["activation_bytes"] / ROWS_BYTES for name, mode in modes.items()}
    assert kept == {"1d": 1 + 8 / 8, "2d": 9 / 8, "2.5d": 9 / 8, "3d": 9 / 8}


def test_bytes_sent_in_forward_are_the_textbook_ones(modes):
    assert modes["1d"]["forward_traffic"] == {"collectives": {"all_reduce": 1}, "sent_bytes": 2 * ROWS_BYTES * 7 / 8}
    # Each rank passes its block of each input and weight to its one peer; in 3D, half of each partial output too.
    assert modes["2d"]["forward_traffic"]["sent_bytes"] == 5 * ROWS_BYTES / 8 + 2 * WEIGHT_BYTES / 4
    assert modes["3d"]["forward_traffic"]["sent_bytes"] == 10 * ROWS_BYTES / 8 + 2 * WEIGHT_BYTES / 8


def test_collectives_are_counted_as_torch_counts_them(modes):
    def count(rank):
        whole, counts = mlp.whole_case(TpBenchmark(seq=16, hidden=64)), {}
        for grid in choose_grids(8, ()):
            case = mlp.split_case(whole, grid, rank.device)
            with CommDebugMode() as forward:
                output = case.forward()
            with CommDebugMode() as backward:
                case.backward(output)
            counts[grid.mode] = [sorted(each.get_comm_counts().values()) for each in (forward, backward)]
        return counts

    assert launch(count, ranks=LaunchConfig(count=8))[0] == {
        name: [sorted(mode[f"{phase}_traffic"]["collectives"].values()) for phase in ("forward", "backward")]
        for name, mode in modes.items()
    }


def test_the_saved_result_names_the_winner_and_the_distortions_and_can_be_gated(saved, modes, capsys):
    show(read_document(saved, TpResult, "result"))
    text = capsys.readouterr().out
    fastest = min(modes, key=lambda name: modes[name]["forward_seconds"] + modes[name]["backward_seconds"])
    assert text.startswith(f"Fastest: {fastest}")
    assert "gloo's reduce-scatter" in text
    assert max(map(len, text.splitlines())) <= 80

    grown = json.loads(saved.read_text())
    grown["modes"]["3d"]["runs"][0]["peak_bytes"][5] *= 1.2
    assert gate(saved, grown).summary.startswith("3d memory on device 5: +20.0%")


def test_a_wrong_gradient_on_one_rank_stops_the_benchmark():
    def run_with_a_fault(rank):
        right = mlp._Megatron.weight_gradient
        mlp._Megatron.weight_gradient = lambda *args: right(*args) * (1 + 1e-4 * rank.index)
        return run_rank(rank, TpBenchmark(seq=4, hidden=8, steps=1), [Grid("1d", (2,))])

    with pytest.raises(RunError, match="1d differs from the unsplit MLP"):
        launch(run_with_a_fault, ranks=LaunchConfig(count=2))


def test_a_mode_that_cannot_divide_the_sizes_is_skipped_with_the_reason(cli):
    result = cli("bench", "tp", "--on", "4xcpu", "--bs", 3, *SMALL, "--json").json
    assert list(result["modes"]) == ["1d"]
    assert result["skipped"] == {"2d": "2d on 4 ranks needs --bs to be a multiple of 2, not 3"}


@without_gpu
def test_missing_gpus_are_clamped_and_one_device_runs_the_baseline(cli):
    result = cli("bench", "tp", "--num_gpus", 4, *SMALL, "--runs", 2)
    assert result.status == 0
    assert "warning: --num-gpus is 4" in result.err
    assert result.out.startswith("unsplit:")
    assert "One device has nothing to split" in result.out


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (("--on", "9xcpu", "--modes", "2d"), 2, "use --bs 9 --hid-dim 1026"),
        (("--on", "4xcpu", "--modes", "3D"), 2, "3d needs at least 8 devices"),
        (("--modes", "4d"), 2, "Choose from: 1d, 2d, 2.5d, 3d"),
        (("--num-steps", 0), 2, "--num-steps must be at least 1"),
        (("--on", "2xcpu:10MiB"), 1, "the benchmark needs"),
    ],
)
def test_what_cannot_run_is_refused_before_launch(cli, flags, status, words):
    result = cli("bench", "tp", *flags)
    assert result.status == status
    assert words in result.err


def test_records_check_their_values():
    assert TpBenchmark(hidden="1k", modes=["3d", "2p5d"]).to_dict()["modes"] == ["2.5d", "3d"]
    with pytest.raises(InputError, match="--bs"):
        TpBenchmark(batch=1.5)


@pytest.mark.gpu
def test_on_gpus(cli):
    result = cli("bench", "tp", "--num-steps", 20, "--json")
    assert result.status == 0, result.err
    for mode in result.json["modes"].values():
        assert mode["max_error"] <= 1e-5
        # cuBLAS's two workspaces, of up to 32 MiB each, are not in the prediction.
        assert -(2**20) <= mode["runs"][0]["peak_bytes"][0] - mode["prediction"]["peak_bytes"] <= 72 * 2**20
