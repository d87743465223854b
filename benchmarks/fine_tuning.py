"""Tunes a real instruct model on a few dozen made-up facts in each format, and asks for them back.

python benchmarks/fine_tuning.py [--model NAME] [--chats N] [--epochs N]

An answer counts if greedy decoding gives exactly the learnt text and then stops. The untuned model is asked too.
"""

import argparse
import random
import tempfile
from pathlib import Path

import datasets
import transformers

import shardwise

COLOURS = ("teal", "amber", "violet", "olive", "coral", "indigo")
TEXT_PASSES = 3  # times as many as for chats: the loss is then spread over questions and headers too


def draw_facts(count, seed):
    rng, facts = random.Random(seed), {}
    while len(facts) < count:
        name = "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(3)).title()
        facts[f"Colour of {name}?"] = f"{name} is {rng.choice(COLOURS)}."
    return facts


def formats(tokenizer):
    def messages(asked, said):
        return [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]

    return {
        "openai.jsonl": lambda asked, said: {"messages": messages(asked, said)},
        "sharegpt.parquet": lambda asked, said: {
            "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]
        },
        "alpaca.csv": lambda asked, said: {"instruction": asked, "input": "", "output": said},
        "prompt-completion.tsv": lambda asked, said: {"prompt": asked, "completion": said},
        "text.jsonl": lambda asked, said: {
            "text": tokenizer.apply_chat_template(messages(asked, said), tokenize=False)
        },
    }


def save(rows, path):
    table = datasets.Dataset.from_list(rows)
    if path.suffix in (".csv", ".tsv"):
        table.to_csv(path, sep="," if path.suffix == ".csv" else "\t")
    else:
        (table.to_parquet if path.suffix == ".parquet" else table.to_json)(path)


def score(model, facts):
    settings = shardwise.Settings(new_tokens=16, batch=len(facts))
    outputs = shardwise.generate(
        model, list(facts), settings, "cpu", decoding=shardwise.Decoding(temperature=0)
    ).outputs
    stopped = [output.finish_reason != "length" for output in outputs]
    right = [output.text == said for output, said in zip(outputs, facts.values(), strict=True)]
    return f"{sum(map(min, right, stopped))} of {len(facts)} answers exact, {sum(stopped)} stop"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--only", default="", help="the formats whose names begin so")
    options = parser.parse_args()
    print(f"untuned: {score(options.model, draw_facts(options.chats, 0))}", flush=True)
    for seed, (name, row) in enumerate(formats(transformers.AutoTokenizer.from_pretrained(options.model)).items()):
        if not name.startswith(options.only):
            continue
        facts = draw_facts(options.chats, seed)
        with tempfile.TemporaryDirectory() as folder:
            data, out = Path(folder, name), Path(folder, "run")
            rows, epochs = [row(*fact) for fact in facts.items()], options.epochs
            if (
                "text" in rows[0]
            ):  # documents are joined, so in one fixed order each would be learnt after its neighbour
                rows, epochs = rows * epochs * TEXT_PASSES, 1
                rows = random.Random(seed).sample(rows, len(rows))
            save(rows, data)
            seq = shardwise.preview_data(options.model, data).suggested_seq or 256
            settings = shardwise.Settings(seq=seq, batch=max(256 // seq, 1))
            how = shardwise.TrainOptions(epochs=epochs, lr=2e-4, decay="linear", save_every=0)
            shardwise.train(options.model, data, out, how, settings=settings, on="cpu")
            print(f"{name}: {score(out, facts)}", flush=True)


if __name__ == "__main__":
    main()
