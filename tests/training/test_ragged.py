"""`train` on samples of unequal lengths: `--seq` is a limit, the plan suits the data, documents can be kept apart."""

import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardwise.models.read import model_from_config
from shardwise.spec.workload import Workload
from shardwise.training.data.samples import Rows
from shardwise.training.data.shuffle import sample_at
from shardwise.training.throughput import RaggedFlops
from tests import tiny
from tests.training.chats import VOCAB, answer, byte_tokenizer, user, write_rows
from tests.training.runs import log_of, same_weights

SIZES = (3, 40, 8, 21, 1, 14, 33, 5, 2, 9, 27, 12)  # of questions, and of answers
LONGEST = 2 * max(SIZES) + 19  # with the template's tokens
CONFIG = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 2**20, "eos_token_id": 257}


def write_chats(path, sizes):
    return write_rows(path, *({"messages": [user("q" * size), answer("a" * size)]} for size in sizes))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ragged")
    tiny.build(**CONFIG).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    return {"model": folder / "model", "data": write_chats(folder / "chats.jsonl", SIZES)}


def test_a_run_learns_what_padding_would_and_its_limit_costs_nothing(train, files, tmp_path):
    flags = "--on cpu:256MiB --global-batch 4 --lr 1e-3"
    padded = train(tmp_path / "padded", f"{flags} --seq 128 --stack transformers", **files).json
    assert train(tmp_path / "no", f"{flags} --seq 512k --stack transformers", status=1, **files).json["fits"] is False
    packed = train(tmp_path / "packed", f"{flags} --seq 512k", **files).json
    assert packed["losses"] == pytest.approx(padded["losses"], abs=1e-5)
    assert packed["grad_norms"] == pytest.approx(padded["grad_norms"], rel=1e-4)
    assert LONGEST <= packed["prediction"]["workload"]["seq"] < LONGEST + 8
    tokens = [line["tokens_per_second"] * line["step_seconds"] for line in log_of(tmp_path / "packed")]
    assert sum(tokens) == pytest.approx(sum(2 * size + 19 for size in SIZES))


def test_the_default_global_batch_follows_the_limit_and_validation_data_is_not_cut(train, files, tmp_path):
    longer = write_chats(tmp_path / "longer.jsonl", [90])
    result = train(tmp_path / "run", f"--on cpu --seq 1024 --steps 1 --eval-data {longer}", **files)
    prediction = result.json["prediction"]
    assert prediction["layout"]["batch"] * prediction["layout"]["grad_accum"] == 2
    assert prediction["workload"]["seq"] == 208 and "are cut" not in result.err


def test_it_resumes_with_or_without_its_limit_and_with_no_other(train, files, tmp_path):
    flags = "--on cpu --global-batch 4 --seq 2048"
    train(tmp_path / "whole", f"{flags} --steps 4", **files)
    train(tmp_path / "run", f"{flags} --steps 1", **files)
    assert "--seq was 2048 and is now 64" in train(tmp_path / "run", "--resume --seq 64", status=2, **files).err
    train(tmp_path / "run", "--resume --steps 2", **files)
    train(tmp_path / "run", f"{flags} --resume --steps 4", **files)
    assert same_weights(tmp_path / "run", tmp_path / "whole")


# Many short chats fill a pack to the brim, and equal ones fill their rows.
@pytest.mark.parametrize("sizes", [[60, *[2, 3, 4, 5] * 4][:16], [54] * 15 + [53]], ids=["short", "equal"])
@pytest.mark.parametrize("flags", ["--batch 2 --loss plain", "--batch 1 --loss chunked --recompute full --lora 4"])
def test_the_peak_never_passes_the_prediction(train, files, tmp_path, sizes, flags):
    data = write_rows(tmp_path / "a.jsonl", *({"messages": [user("q"), answer("a" * 2 * size)]} for size in sizes))
    result = train(tmp_path / "run", f"--on cpu --global-batch 16 {flags}", model=files["model"], data=data).json
    assert 0.6 < result["runs"][0]["peak_bytes"][0] / result["prediction"]["peak_bytes"] <= 1


def test_nor_do_the_tiles_of_a_shorter_row(train, files, tmp_path):
    data = write_chats(tmp_path / "a.jsonl", [244])  # 507 tokens would be one tile, and the 520 planned are two
    flags = "--on cpu --global-batch 1 --loss chunked --recompute full --lora 4 --set intermediate_size=512"
    result = train(tmp_path / "run", f"{flags} --from-scratch", model=files["model"], data=data).json
    assert result["runs"][0]["peak_bytes"][0] <= result["prediction"]["peak_bytes"]


def test_a_much_fuller_step_is_metered_too(train, files, tmp_path):
    sizes = [200 if index == sample_at(2, 3, 0) else 2 for index in range(3)]
    data = write_chats(tmp_path / "a.jsonl", sizes)
    result = train(tmp_path / "all", "--on cpu --global-batch 1", model=files["model"], data=data).json
    first = train(tmp_path / "first", "--on cpu --global-batch 1 --steps 2", model=files["model"], data=data).json
    assert result["runs"][0]["peak_bytes"][0] > 2 * first["runs"][0]["peak_bytes"][0]


@pytest.mark.parametrize("kind", ["text", "ids"])
def test_isolated_documents_have_the_loss_of_each_alone(train, files, tmp_path, kind):
    texts = ["One.", "A second, which the end of a sample cuts in two.", "Three", "The fourth one"]
    documents = [[*byte_tokenizer()(text)["input_ids"], 257] for text in texts]
    data = write_rows(tmp_path / "a.jsonl", *({"text": text} for text in texts))
    if kind == "ids":
        np.save(data := tmp_path / "a.npy", np.concatenate(documents))
    ends = np.cumsum(list(map(len, documents)))
    pieces = np.split(np.concatenate(documents), sorted({*ends[:-1], *range(32, ends[-1], 32)}))
    model, rows = tiny.build(**CONFIG), [torch.tensor(piece)[None] for piece in pieces if len(piece) > 1]
    losses = [model(input_ids=row, labels=row).loss.item() for row in rows]
    expected = np.average(losses, weights=[row.numel() - 1 for row in rows])

    flags, names = "--on cpu --seq 32 --global-batch 3 --steps 1", {"model": files["model"], "data": data}
    assert train(tmp_path / "apart", f"{flags} --isolate-documents", **names).json["losses"] == pytest.approx(
        [expected]
    )
    assert train(tmp_path / "joined", flags, **names).json["losses"] != pytest.approx([expected], abs=1e-4)
    assert "--isolate-documents was" not in train(tmp_path / "apart", "--resume --steps 2", **names).err
    assert json.loads((tmp_path / "apart/step-2/training.json").read_text())["recipe"]["isolate_documents"]
    changed = train(tmp_path / "joined", "--resume --steps 2 --isolate-documents", **names)
    assert "--isolate-documents was False and is now True" in changed.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--stack transformers", "use --stack shardwise"), ("--set eos_token_id=null", "--set eos_token_id=N")],
)
def test_isolation_that_cannot_be_had_is_refused(train, tmp_path, flags, message):
    bare = tiny.write_config(tmp_path / "bare")
    flags = f"--on cpu --seq 16 --from-scratch --isolate-documents {flags}"
    assert message in train(tmp_path / "run", flags, model=bare, status=2).err


def test_mfu_counts_the_work_that_ragged_rows_need():
    model, lengths, seq = tiny.build(**CONFIG), (100, 20, 7), 128
    model.set_attn_implementation("eager")

    def flops(length, learnt):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(1, length, dtype=torch.long), logits_to_keep=learnt).logits.sum().backward()
        return counter.get_total_flops()

    present = (np.arange(seq) < np.array(lengths)[:, None]).astype(np.int64)
    rows = Rows(input_ids=present, labels=np.where(np.arange(seq) < 5, present, -100), present=present)
    shape = model_from_config(tiny.TINY_LLAMA | CONFIG).shape
    expected = sum(flops(length, 5) for length in lengths) / sum(lengths) / (flops(seq, seq) / seq)
    relative = RaggedFlops(shape, Workload(task="train", seq=seq, precision="fp32")).relative(rows)
    assert relative == pytest.approx(expected, rel=1e-3)
