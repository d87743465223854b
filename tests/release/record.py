"""Records a release: files as its users stored them, and all that their programs can be written against.

    python -m tests.release.record FOLDER

Run it once, with the release installed, and move FOLDER to `tests/release/fixtures/COMMIT`. Never record one again.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers

import shardwise
from shardwise.training.demo import write_byte_tokenizer
from tests import tiny
from tests.release import surface

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TEXT = "One, two.\n\n\nThree and four.\n\n    five = 5\nSix, seven, eight and nine.\n" * 4
LEARNING = "--lr 0.01 --steps 5 --save-every 2"
RUNS = {
    "text-run": f"--data text.txt --plan training-plan.json {LEARNING}",
    "lora-run": f"--data chats.jsonl --on cpu:1GiB --lora 2 --lora-targets q_proj,v_proj --seq 64 --batch 2 {LEARNING}",
}
MEASUREMENTS = {
    "measure.json": "measure model --on cpu:1GiB --seq 16 --lora 2 --kernels stock --steps 1",
    "train.json": "train model --data text.txt --on cpu:1GiB --seq 16 --batch 2 --loss plain --steps 2 --out gated",
    "generate.json": "generate model --plan generation-plan.json --prompt One --temperature 0",
}


def run(line):
    status, answer = surface.run(line)
    assert status == 0, line
    return answer


def write(name, value):
    """One entry a line, so that the file stays short and a diff readable."""
    lines = (f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_inputs():
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tiny.build(**sizes, vocab_size=257, eos_token_id=256, tie_word_embeddings=True).save_pretrained("model")
    write_byte_tokenizer(Path("model"))
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    Path("text.txt").write_text(TEXT)
    turns = (("user", "{0} + {0}?"), ("assistant", "{1}"), ("user", "Sure?"), ("assistant", "Yes."))
    chats = ([{"role": role, "content": text.format(n, 2 * n)} for role, text in turns] for n in range(10))
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def own_loop_step(model, optimizer):
    ids = torch.arange(32).view(2, 16)
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def write_own_loop():
    """Saves the second step of a loop of the user's own, and returns the losses of all five."""
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = [own_loop_step(model, optimizer) for _ in range(2)]
    shardwise.checkpoint.save("own-loop", model, optimizer, step=2)
    return losses + [own_loop_step(model, optimizer) for _ in range(3)]


def write_stored_files():
    write_inputs()
    run("plan model --task train --on 2xcpu:1GiB --shard full --seq 16 --global-batch 4 -o training-plan.json")
    run("plan model --task generate --on cpu:1GiB --seq 8 --new-tokens 6 -o generation-plan.json")
    losses = {name: run(f"train model {flags} --out {name}")["losses"] for name, flags in RUNS.items()}
    for name in RUNS:
        for path in set(Path(name).iterdir()) - {Path(name, "step-2")}:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    write("losses.json", losses | {"own-loop": write_own_loop()})
    for name, line in MEASUREMENTS.items():
        write(name, run(line))


def write_surface():
    write("keys.json", {line: sorted(surface.json_keys(surface.run(line)[1])) for line in surface.COMMANDS})
    write("flags.json", surface.flags())
    write("names.json", surface.exported_names())
    write("objects.json", {name: surface.describe(value) for name, value in surface.public_objects().items()})


def record(folder):
    folder.mkdir()
    with surface.inside(folder):
        write_stored_files()
        write_surface()
        shutil.move(run("hardware calibrate --seconds 2")["files"][0], "calibration.json")
        for scratch in ("home", "gated", "new-run", "converted"):
            shutil.rmtree(scratch)
        Path("own-loop/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
