"""Random tight budgets on which a fit exists: how often does each planner offload, or overflow a card?

    python benchmarks/placement.py [--budgets 300]

Every budget is built around a random split that fits, with 0.5 to 3 GiB to spare on each card, so a fit is known to
exist without asking either planner. The maps are judged by sizes taken from transformers' own meta model and by the
plain formula for keys and values, not by our accounting. Nothing runs on a GPU.
"""

import argparse
import logging
import random
from collections import Counter
from itertools import pairwise

import torch
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

import shardwise
from shardwise.cost.memory.offload import place_of
from shardwise.modeling.skeleton import build_skeleton, config_from_dict
from shardwise.models.read import read_model

GiB = 2**30
MODELS = ("llama-3.1-8b", "llama-3.1-70b", "mixtral-8x7b", "gemma-7b", "qwen2.5-7b", "llama-3.2-3b")
CONTEXTS = (8192, 32768)
NEW_TOKENS = 256


class Subject:
    def __init__(self, name):
        self.name = name
        self.model = build_skeleton(config_from_dict(read_model(name).config), dtype=torch.bfloat16)
        config = self.model.config
        self.layers = config.num_hidden_layers
        self.contexts = [context for context in CONTEXTS if context <= config.max_position_embeddings]
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.cache_bytes_per_token = 2 * config.num_key_value_heads * head_dim * 2
        self.repeated_bytes_per_token = 2 * config.num_attention_heads * head_dim * 2

    def held(self, device_map, context):
        """Weights and cache by place. An offloaded block's cache lies on the first GPU."""
        held, seen = Counter(), set()
        for name, tensor in self.model.named_parameters(remove_duplicate=False):
            if (key := (id(tensor), place_of(name, device_map))) not in seen:
                seen.add(key)
                held[key[1]] += tensor.nbytes
        for layer in range(self.layers):
            place = place_of(f"model.layers.{layer}.mlp", device_map)
            held[place if isinstance(place, int) else 0] += self.cache_bytes_per_token * context
        return held

    def budgets(self, rng, context):
        cuts = [0, *sorted(rng.sample(range(1, self.layers), rng.randint(0, 3))), self.layers]
        split = {f"model.layers.{i}": gpu for gpu, span in enumerate(pairwise(cuts)) for i in range(*span)}
        split[""] = 0
        if not self.model.config.tie_word_embeddings:
            split |= dict.fromkeys(("model.norm", "lm_head"), len(cuts) - 2)
        held = self.held(split, context)
        # Under a mask, transformers repeats the running block's keys and values for every head: 1 GiB for a 70B at 32k.
        least = 1.05 * self.repeated_bytes_per_token * context
        return [held[gpu] + int(max(rng.uniform(0.5, 3) * GiB, least)) for gpu in range(len(cuts) - 1)]

    def ours(self, budgets, context):
        on = ",".join(f"gpu:{budget}" for budget in budgets) + ",cpu:1TiB"
        settings = shardwise.Settings(task="generate", seq=context - NEW_TOKENS, new_tokens=NEW_TOKENS, batch=1)
        return shardwise.plan(self.name, settings, shardwise.Hardware(on=on, reserve=0)).plan.device_map

    def theirs(self, budgets, balanced):
        memory = {**dict(enumerate(budgets)), "cpu": 1024 * GiB}
        whole = self.model._no_split_modules
        if balanced:
            memory = get_balanced_memory(self.model, memory, no_split_module_classes=whole)
        return infer_auto_device_map(self.model, max_memory=memory, no_split_module_classes=whole)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budgets", type=int, default=300)
    parser.add_argument("--quick", action="store_true", help="30 budgets")
    args = parser.parse_args()
    count = 30 if args.quick else args.budgets
    logging.disable(logging.WARNING)  # the peer notes, each time, that the GPUs are not here
    rng, subjects, faults = random.Random(0), [Subject(name) for name in MODELS], Counter()
    for index in range(count):
        subject = subjects[index % len(subjects)]
        context = rng.choice(subject.contexts)
        budgets = subject.budgets(rng, context)
        maps = {
            "shardwise": subject.ours(budgets, context),
            'transformers "auto"': subject.theirs(budgets, balanced=True),
            'transformers "sequential"': subject.theirs(budgets, balanced=False),
        }
        for planner, device_map in maps.items():
            held = subject.held(device_map, context)
            offloaded = bool(held["cpu"] or held["disk"])
            overflowing = any(held[gpu] > budget for gpu, budget in enumerate(budgets))
            faults.update({(planner, 0): offloaded, (planner, 1): overflowing, (planner, 2): offloaded or overflowing})
    print(f"{f'Of {count} budgets':28}{'offloaded':>12}{'overflowing':>12}{'either':>12}")
    for planner in maps:
        print(f"{planner:28}" + "".join(f"{faults[planner, column]:12}" for column in range(3)))
    return 1 if faults["shardwise", 2] else 0


if __name__ == "__main__":
    raise SystemExit(main())
