import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise import GateRules, InputError, gate
from shardwise.spec.documents import write_document
from shardwise.spec.measurement import Machine, Measurement, Run

GOLDEN = [100, 97, 99, 102, 98]
UNCHANGED = [97, 96.5, 99, 101, 98]
SLOWER = [speed * 0.8 for speed in UNCHANGED]
CPU = {"cluster": {"groups": [{"device": {"kind": "cpu"}}]}}
GPU = {"cluster": {"groups": [{"device": {"kind": "gpu"}}]}}


def measured(speeds=GOLDEN, peaks=(1000, 100), loss=None, **rest):
    return {"runs": [{"tokens_per_second": s, "peak_bytes": list(peaks), "loss": loss} for s in speeds], **rest}


@pytest.fixture
def gated(cli, tmp_path):
    def run(golden, new, *flags):
        for name, document in (("golden.json", golden), ("run.json", new)):
            (tmp_path / name).write_text(json.dumps(document))
        return cli("gate", tmp_path / "golden.json", tmp_path / "run.json", *flags)

    return run


@pytest.mark.parametrize(
    ("speeds", "verdict", "status"),
    [
        (UNCHANGED, "pass", 0),
        (SLOWER, "regression", 1),
        ([96], "inconclusive", 3),
        ([50, 51], "inconclusive", 3),
        ([60, 140, 80, 120, 95], "inconclusive", 3),
        ([97, 40, 99, 101, 98, 100, 99, 98], "pass", 0),
        ([200, 201, 202], "pass", 0),
    ],
)
def test_speed_is_weighed_against_the_spread(gated, speeds, verdict, status):
    result = gated(measured(), measured(speeds), "--json")
    assert (result.json["verdict"], result.status) == (verdict, status)


def test_a_slowdown_comes_with_its_size_and_interval(gated):
    speed = gate(measured(), measured(SLOWER)).checks[0]
    assert speed.interval[0] < speed.change == pytest.approx(0.8 * 98.3 / 99.2 - 1, abs=0.005)
    assert speed.change < speed.interval[1] < -0.15
    assert gated(measured(), measured(SLOWER)).out.startswith("Regression: speed: -20.8% (90% interval -22.")
    assert gated(measured(), measured(SLOWER), "--tolerance", "25%").status == 0


def test_the_golden_spread_counts_too():
    assert gate(measured([60, 140, 80, 120, 100]), measured(UNCHANGED)).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("golden", "speed", "status"), [(GOLDEN, 93.5, 0), (GOLDEN, 93.4, 1), ([100], 99, 3), ([0.1] * 3, 0.1, 0)]
)
def test_the_sigma_rule(gated, golden, speed, status):
    # The mean is 99.2 and the deviation 1.9235, so the floor is 93.43.
    assert gated(measured(golden), measured([speed]), "--rule", "sigma").status == status


@pytest.mark.parametrize(
    ("peaks", "flags", "status"),
    [
        ((1099, 109), (), 0),
        ((1100, 100), (), 1),
        ((900, 111.5), (), 1),
        ((1150, 100), ("--memory-tolerance", "20%"), 0),
        ((1000, 100), ("--memory-tolerance", "0"), 0),
        ((1001, 100), ("--memory-tolerance", "0"), 1),
        ((1000,), (), 3),
    ],
)
def test_each_device_has_its_own_memory_limit(gated, peaks, flags, status):
    assert gated(measured(), measured(peaks=peaks), *flags).status == status


def test_one_run_is_enough_for_memory():
    run = measured()
    run["runs"][3]["peak_bytes"] = [1000, 200]
    assert gate(measured(), run).summary.startswith("memory on device 1: +100.0%")
    assert gate(measured(), measured([100], peaks=(2000, 100))).verdict == "regression"
    assert gate(measured(), measured([1]), GateRules(only=["memory"])).verdict == "pass"


def test_a_figure_that_is_absent_never_passes_for_checked():
    speeds_only = {"runs": [{"tokens_per_second": speed} for speed in GOLDEN]}
    assert gate(speeds_only, speeds_only).summary == "no regression in speed"
    assert gate(measured(), speeds_only).verdict == "inconclusive"
    assert gate(speeds_only, speeds_only, GateRules(only="memory")).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [(5.05, "pass"), (4, "pass"), (None, "pass"), (5.2, "regression"), (float("nan"), "regression")],
)
def test_loss(gated, loss, verdict):
    assert gated(measured(loss=5), measured(loss=loss), "--json").json["verdict"] == verdict


@pytest.mark.parametrize("command", ["measure", "bench lm"])
def test_a_loss_that_diverged_is_a_regression_once_saved(cli, tmp_path, command):
    for name, loss in (("golden.json", 5.0), ("run.json", float("nan"))):
        runs = tuple(Run(tokens_per_second=speed, peak_bytes=(1000,), loss=loss) for speed in GOLDEN)
        write_document(tmp_path / name, Measurement(command=command, subject={"task": "train"}, runs=runs))
    result = cli("gate", tmp_path / "golden.json", tmp_path / "run.json", "--json")
    assert (result.status, "diverged" in result.json["summary"]) == (1, True)
    assert cli("gate", tmp_path / "run.json", tmp_path / "golden.json").status == 2


def test_training_runs_compare_their_loss_only_at_the_same_step():
    golden = measured(loss=2, first_step=1, losses=[5, 4, 3, 2])
    assert gate(golden, measured(loss=3, first_step=3, losses=[3, 3])).verdict == "regression"
    shorter = gate(golden, measured(loss=3, first_step=1, losses=[5, 4, 3]))
    assert shorter.verdict == "pass"
    assert "steps 4 and 3" in shorter.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ({"subject": {"seq": 64}}, {"subject": {"seq": 128}}, "seq was 64 and is 128"),
        ({"subject": {"seq": 64}}, {"subject": {"seq": 64, "lora": 8}}, "lora was none and is 8"),
        ({"command": "train"}, {"command": "bench lm"}, "command was train and is bench lm"),
        ({"machine": {"devices": ["A100"] * 2}}, {"machine": {"devices": ["T4"] * 2}}, "2 × A100 and is 2 × T4"),
        ({"machine": {"cores": 2}, "prediction": CPU}, {"machine": {"cores": 8}, "prediction": CPU}, "cores was 2"),
    ],
)
def test_what_makes_runs_not_comparable_is_named(gated, old, new, named):
    result = gated(measured(**old), measured(SLOWER, **new))
    assert result.status == 3
    assert result.out.startswith("Not comparable")
    assert named in result.out
    assert gated(measured(**old), measured(SLOWER, **new), "--any-device").status == (1 if "machine" in old else 3)


def test_a_setting_that_a_later_version_adds_leaves_a_golden_file_comparable():
    result = gate(measured(subject={"seq": 64}), measured(SLOWER, subject={"seq": 64, "cp": 1}))
    assert result.verdict == "regression"
    assert "Only one side records cp" in result.notes[0]


def test_versions_and_a_gpu_hosts_cores_are_shown_and_still_compared(gated):
    golden = measured(machine={"cores": 2, "versions": {"torch": "2.11.0"}}, prediction=GPU)
    result = gated(golden, measured(SLOWER, machine={"cores": 8, "versions": {"torch": "2.13.0"}}, prediction=GPU))
    assert result.status == 1
    assert ["torch", "2.11.0", "2.13.0"] in [line.split() for line in result.out.splitlines()]


def test_modes_are_judged_one_by_one():
    golden = {"modes": {"1d": measured(), "2d": measured()}}
    assert gate(golden, golden).verdict == "pass"
    assert gate(golden, {"modes": {"1d": measured(), "2d": measured(SLOWER)}}).summary.startswith("2d speed: -20")
    assert gate(golden, {"modes": {"1d": measured()}}).summary == "modes was 1d, 2d and is 1d"
    assert gate(golden, measured()).verdict == gate(measured(), golden).verdict == "not-comparable"


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["devices", "versions", "cores", "cluster", "groups", "device"]), inner)
    ),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from(["kind", "machine", "prediction", "subject", "losses", "first_step"]), anything))
def test_figures_come_from_runs_alone(rest):
    assert gate(measured(tokens_per_second=1), measured(SLOWER, **rest)).verdict == "regression"


@given(st.dictionaries(st.sampled_from(["tokens_per_second", "peak_bytes", "loss"]), anything))
def test_any_run_gives_a_verdict_or_an_input_error(entry):
    document = {"runs": [{"tokens_per_second": 1, **entry}] * 3}
    try:
        assert gate(document, document).verdict == "pass"
    except InputError as error:
        assert "runs[0]" in error.message or "loss" in error.message


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"kind": "prediction"}, "has no `runs`: it is a 'prediction' document"),
        ({"runs": []}, "one or more runs"),
        ({"runs": [100]}, "`runs[0]`"),
        ({"runs": [{"peak_bytes": [1]}]}, "it is missing"),
        *[(measured([100, speed]), "`runs[1].tokens_per_second`") for speed in (0, -1, "9", True, float("nan"), 1e999)],
        (measured(peaks=(1, -1)), "`runs[0].peak_bytes`"),
        (measured(loss="low"), "`runs[0].loss`"),
        ({"runs": measured()["runs"] + measured(peaks=(1,))["runs"]}, "`runs[5].peak_bytes`"),
        ({"modes": {"2d": {}}}, "modes['2d'].runs"),
        (measured([1] * 2001), "limit of 2,000"),
        (measured(schema=99), "schema 99"),
    ],
)
def test_nonsense_is_refused(gated, document, cause):
    result = gated(measured(), document, "--json")
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert "run.json" in result.err


@pytest.mark.parametrize(
    "flags",
    [("--tolerance", "-1%"), ("--tolerance", "100%"), ("--memory-tolerance", "1.1"), ("--rule", "x"), ("--only", "")],
)
def test_bad_rules_are_refused(gated, flags):
    result = gated(measured(), measured(), *flags)
    assert result.status == 2
    assert flags[0] in result.err


def test_markdown_holds_the_figures_and_keeps_names_as_text(gated, tmp_path):
    name = "<b>@all|[x](y)\n\x1b[2J"
    golden, run = measured(machine={"versions": {name: "1"}}), measured(SLOWER, machine={"versions": {name: "2"}})
    assert "\x1b" not in gated(golden, run, "--markdown", tmp_path / "summary.md").out
    lines = (tmp_path / "summary.md").read_text().splitlines()
    assert lines[0] == "### Performance gate: regression"
    assert "| peak 1 | 100 B | 100 B | +0.0% | +10.0% | pass |" in lines
    assert r"| \<b\>\@all\|\[x\](y)  \[2J | 1 | 2 |" in lines


def test_the_assertion_takes_records():
    def record(speeds):
        runs = tuple(Run(tokens_per_second=speed, peak_bytes=(1,)) for speed in speeds)
        return Measurement(runs=runs, machine=Machine(devices=("a",)))

    assert shardwise.assert_no_regression(record(GOLDEN), record(UNCHANGED)).verdict == "pass"
    with pytest.raises(AssertionError, match=r"regression: speed: -20\.8%"):
        shardwise.assert_no_regression(record(GOLDEN), record(SLOWER), allow_inconclusive=True)
    with pytest.raises(AssertionError, match="too few runs"):
        shardwise.assert_no_regression(record(GOLDEN), record([96]))
    assert shardwise.assert_no_regression(record(GOLDEN), record([96]), allow_inconclusive=True).checks


def test_the_gate_needs_neither_torch_nor_numpy_and_reads_what_powershell_saves(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(measured(), indent=2), encoding="utf-16", newline="\r\n")
    script = (
        "import sys; sys.modules.update(torch=None, numpy=None, scipy=None)\n"
        "from shardwise.cli.main import main; sys.exit(main(['gate', 'a.json', 'a.json']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:5]) == (0, "Pass:"), done.stderr
