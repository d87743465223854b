import json
import math
import random
from pathlib import Path

import pytest
import torch
from torch import nn

from shardwise import GateRules, assert_no_regression, gate
from shardwise.bench.devices import benchmark_cluster
from shardwise.bench.lm.corpus import load_corpus
from shardwise.bench.lm.model import build_model
from shardwise.bench.lm.run import decide
from shardwise.report.terminal import show
from shardwise.spec.commands.bench import LmBenchmark, LmResult
from shardwise.spec.documents import read_document

GOLDEN = Path(__file__).with_name("golden_lm.json")
BATCH, EVAL_BATCH, SEQ = 30, 7, 35
SIZES = ("--batch", BATCH, "--eval-batch", EVAL_BATCH, "--lr", 0.01)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Kernels' scratch memory grows with their threads, and the golden file must hold on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three whole windows and a short one; the other texts have words that training has not."""
    folder, draw = tmp_path_factory.mktemp("text"), random.Random(0)
    for split, count, kinds in (("train", 3700, 1500), ("valid", 600, 1700), ("test", 400, 1700)):
        words = [f"w{int(kinds * draw.random() ** 3)}" for _ in range(count)]
        (folder / f"{split}.txt").write_text("\n".join(" ".join(words[i : i + 20]) for i in range(0, count, 20)))
    return folder


@pytest.fixture(scope="module")
def plain(data):
    """The same training in one process, with torch's own layer and loss: each step's loss, then both evaluations."""
    corpus = load_corpus(data)
    model = build_model(LmBenchmark(), corpus.vocabulary)
    table, layer, decoder = model[0].weight, model[2].stock, model[3]
    waves = [[(math.cos if i % 2 else math.sin)(t / 10_000 ** (i // 2 / 25)) for i in range(50)] for t in range(SEQ)]

    def losses(words, rows):
        strands = torch.tensor(words[: len(words) // rows * rows]).view(rows, -1)
        for inputs, targets in zip(strands[:, :-1].split(SEQ, 1), strands[:, 1:].split(SEQ, 1), strict=True):
            length = inputs.shape[1]
            hidden = table[inputs] * 50**0.5 + torch.tensor(waves[:length])
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(length))
            yield nn.functional.cross_entropy(decoder(hidden).transpose(1, 2), targets, reduction="none").flatten()

    optimizer, curve = torch.optim.Adam(model.parameters(), lr=0.01), []
    for each in losses(corpus.train, BATCH):
        curve.append(each.mean().item())
        each.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return curve + [torch.cat(list(losses(words, EVAL_BATCH))).mean().item() for words in (corpus.valid, corpus.test)]


def figures(result):
    return [*result["losses"], result["valid_loss"], result["test_loss"]]


@pytest.fixture(scope="module")
def four_stages(cli, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "run.json"
    result = cli("bench", "lm", "--on", "4xcpu", "--data", data, *SIZES, "--json", "-o", path)
    assert result.status == 0, result.err
    return result, path


def test_four_stages_with_uneven_micro_batches_learn_as_one_process_does(four_stages, plain):
    result = four_stages[0].json
    assert result["balance"] == [1, 1, 1, 1]
    assert len(result["losses"]) == 4
    assert figures(result) == pytest.approx(plain, abs=1e-4)
    assert result["test_perplexity"] == pytest.approx(math.exp(plain[-1]), rel=1e-4)
    (run,) = result["runs"]
    assert run["tokens_per_second"] * sum(run["samples_seconds"]) == pytest.approx((3885 // BATCH - 1) * BATCH)


def test_the_log_and_the_report(four_stages, plain, capsys):
    assert f"ms/batch  loss {plain[0]:.3f}  perplexity" in four_stages[0].err
    assert "loss scale" in four_stages[0].err
    show(read_document(four_stages[1], LmResult, "result"))
    text = capsys.readouterr().out
    assert all(words in text for words in ("words/s", "Validation", "Test", "predicted", "rank 3"))


def test_memory_has_not_regressed(four_stages):
    """The project's own use of the gate. After a deliberate change, copy the file that the failure names."""
    try:
        assert_no_regression(GOLDEN, four_stages[1], GateRules(only=["memory"], any_device=True))
    except AssertionError as error:
        pytest.fail(f"{error}\nIf that is intended: cp {four_stages[1]} {GOLDEN}")


def test_that_gate_would_notice_growth(four_stages):
    grown = json.loads(four_stages[1].read_text())
    grown["machine"]["devices"] = ["another processor"] * 4
    grown["runs"][0]["peak_bytes"][2] *= 1.25
    assert gate(GOLDEN, grown, GateRules(only=["memory"], any_device=True)).verdict == "regression"


def test_each_stages_memory_is_as_predicted(four_stages):
    result = four_stages[0].json
    predicted = [device["peak_bytes"] for device in result["prediction"]["devices"]]
    assert result["runs"][0]["peak_bytes"] == pytest.approx(predicted, rel=0.15)


def test_repeats_start_afresh_and_steps_shortens_them(cli, data, plain):
    result = cli("bench", "lm", "--on", "cpu", "--data", data, *SIZES, "--steps", 2, "--runs", 2, "--json").json
    assert [run["loss"] for run in result["runs"]] == pytest.approx([plain[1]] * 2, abs=1e-4)
    assert result["runs"][0]["peak_bytes"] == pytest.approx([result["prediction"]["peak_bytes"]], rel=0.05)


def follows_fp32_in_pure_fp16(result, plain):
    assert result.status == 0, result.err
    assert result.json["subject"]["precision"] == "fp16-true"
    assert result.json["loss_scale"] >= 1024
    assert figures(result.json) == pytest.approx(plain, abs=0.03)


def test_pure_fp16(cli, data, plain):
    flags = ("--on", "3xcpu", "--balance", "1,1,2", "--precision", "fp16", "--json")
    follows_fp32_in_pure_fp16(cli("bench", "lm", "--data", data, *SIZES, *flags), plain)


@pytest.mark.gpu
def test_on_gpus(cli, data, plain):
    follows_fp32_in_pure_fp16(cli("bench", "lm", "--data", data, *SIZES, "--json"), plain)


@pytest.mark.parametrize(
    ("stages", "balance", "sizes"),
    [(2, "cost", (3, 1)), (2, "even", (2, 2)), (3, "even", (2, 1, 1)), (2, "1,3", (1, 3))],
)
def test_balance(data, stages, balance, sizes):
    job = decide(LmBenchmark(balance=balance), load_corpus(data), benchmark_cluster(f"{stages}xcpu"))
    assert (job.balance, job.micro_batches) == (sizes, stages)


def test_the_ends_start_uniform_within_a_tenth():
    model = build_model(LmBenchmark(), 1000)
    assert len(model) == 4
    for weight in (model[0].weight, model[3].weight):
        assert (weight.abs().max().item(), weight.std().item()) == pytest.approx((0.1, 0.1 / 3**0.5), rel=0.01)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--balance", "1,1"), "places 2 layers, and the model has 4"),
        (("--balance", "0,4"), "at least 1"),
        (("--balance", "evne"), "did you mean `even`"),
        (("--balance", "1,1,2", "--on", "2xcpu"), "3 stages, for 2 devices"),
        (("--heads", 3), "--width 51"),
        (("--batch", 2000), "use --batch 1942 or less"),
        (("--batch", 2, "--micro-batches", 3), "cannot fill 3 micro-batches"),
        (("--precision", "bf16-mixed"), "does not run in bf16-mixed"),
        (("--data", "nowhere"), "nowhere does not exist"),
    ],
)
def test_bad_input(cli, data, flags, words):
    result = cli("bench", "lm", "--data", data, *flags)
    assert result.status == 2
    assert words in result.err


def test_at_full_size_no_rank_passes_256_mib(cli, reference_data):
    flags = ("--on", "cpu", "--data", reference_data / "wikitext-2", "--steps", 1, "--eval-steps", 1, "--json")
    (run,) = cli("bench", "lm", *flags).json["runs"]
    assert run["peak_bytes"][0] < 256 * 2**20
    assert run["loss"] == pytest.approx(math.log(28_785), abs=0.2)
