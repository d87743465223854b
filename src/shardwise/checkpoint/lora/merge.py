"""Merges a LoRA adapter into its base, lazily, so that the result computes what peft's live model does."""

from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, listed
from shardwise.checkpoint.lora import nf4, tables
from shardwise.checkpoint.lora.base import AdapterBase, describe_base
from shardwise.checkpoint.lora.experts import MergedExperts, adapted_parameter
from shardwise.checkpoint.lora.factors import Factors, MergedMatrix, merged_bias
from shardwise.checkpoint.lora.keys import TOKEN_ROWS, adapter_parts, is_adapter, plain_names, whole_tensors
from shardwise.checkpoint.lora.options import USE_PEFT, AdapterOptions
from shardwise.checkpoint.matching import same_values
from shardwise.checkpoint.tensors import Computed, StoredTensor, like
from shardwise.models.config import with_values
from shardwise.spec.errors import InputError
from shardwise.spec.lora_targets import matches

Parts = dict[str, StoredTensor]  # one module's, as `adapter_parts` names them


def other_base(adapter: Weights, which: str) -> str:
    """Return the hint for giving another base. It names the command, since only that one has the flag."""
    return f"merge it with `shardwise checkpoint convert {adapter.path} MERGED --base MODEL`, where MODEL is {which}"


def merge(adapter: Weights, options: AdapterOptions, base: Weights) -> Weights:
    """Return `base` with the adapter merged in."""
    if nf4.is_bnb_4bit(base):
        base = nf4.unpacked(base)
    if (base.config or {}).get("quantization_config"):
        message = f"{base.path} is quantized, so an adapter cannot be merged into it"
        raise InputError(message, other_base(adapter, "the unquantized base"))
    return _Merger(adapter, options, describe_base(base, fuse_experts=bool(options.target_parameters))).result()


class _Merger:
    """A merger changes the base's tensors in peft's own order: saved ones, trained copies, and then the adapters."""

    def __init__(self, adapter: Weights, options: AdapterOptions, base: AdapterBase) -> None:
        self.adapter, self.options, self.base = adapter, options, base
        self.before = base.weights.tensors
        self.tensors = dict(self.before)

    def result(self) -> Weights:
        vocab = self._take_whole_tensors()
        if self.options.ensure_weight_tying:
            self._drop_head_bias()
        frozen, parts = dict(self.tensors), adapter_parts(self.adapter.tensors)
        self._take_tokens({module: part[TOKEN_ROWS] for module, part in parts.items() if TOKEN_ROWS in part})
        for module, part in parts.items():
            if part.keys() != {TOKEN_ROWS}:
                self._take_factors(module, part)
        base = self.base.weights
        changes: dict[str, Any] = {"vocab_size": vocab} if vocab else {}
        if self._unties():
            changes["tie_word_embeddings"] = False
            if self.base.model and getattr(self.base.model.config, "scale_decoder_outputs", False):
                changes["scale_decoder_outputs"] = True  # or T5 would take the lack of a tie to mean no scaling
        return replace(
            base,
            path=self.adapter.path,
            step=self.adapter.step,
            tensors=self.tensors,
            config=base.config and with_values(base.config, changes),
            config_changes=base.config_changes | changes,
            warnings=(*base.warnings, *self._unadapted(frozen)),
        )

    def _key(self, name: str) -> str:
        key = self.base.keys.get(name, name)
        if key not in self.before:
            self._wrong_base(f"{self.adapter.path} adapts {name}, which {self.base.weights.path} lacks")
        return key

    def _wrong_base(self, message: str) -> NoReturn:
        raise BadFileError(self.adapter.path, message, other_base(self.adapter, "the one that it was trained on"))

    def _tied_to(self, key: str) -> list[str]:
        return [other for other, tensor in self.before.items() if tensor is self.before[key] and other != key]

    def _take_whole_tensors(self) -> int | None:
        """Put in the tensors that were saved whole. Return the size of the vocabulary, if they change it."""
        shared, copies = (
            {self._key(name): tensor for name, tensor in group.items()}
            for group in whole_tensors(self.adapter.tensors, self.options.modules_to_save)
        )
        for key, tensor in shared.items():
            self.tensors |= dict.fromkeys(self._tied_to(key), tensor)
        self.tensors |= shared | copies
        cut, vocab = tables.resized(self.tensors, self.base, self.adapter)
        self.tensors |= cut
        for key in (*shared, *copies, *cut):
            tensor, shape = self.tensors[key], self.before[key].shape
            if tensor.shape != ((vocab, *shape[1:]) if vocab and key in self.base.tables else shape):
                self._wrong_base(f"{key} is {list(tensor.shape)} in {self.adapter.path}, and {list(shape)} in its base")
            for other in self._tied_to(key):
                if self.tensors[other].shape == tensor.shape and same_values(self.tensors[other], tensor):
                    self.tensors[other] = tensor  # a tied pair that was saved twice
        return vocab

    def _drop_head_bias(self) -> None:
        """Zero the bias of a head that peft tied to the embedding's trained copy: it makes that head without one."""
        saved = {self._key(name) for name in plain_names(self.adapter.tensors) if not is_adapter(name)}
        for key in self.base.tables[1:]:
            weight, bias = f"{key.removesuffix('bias')}weight", self.tensors[key]
            if weight in saved and key not in saved:
                zeros = partial(torch.zeros, bias.shape)
                self.tensors[key] = Computed(**like(bias), compute=zeros)

    def _take_tokens(self, rows: Parts) -> None:
        trained = {self._key(f"{module}.weight"): module for module in rows}
        if self.options.trainable_token_indices and not trained:
            message = f"{self.adapter.path} lacks the rows that its `trainable_token_indices` names"
            raise BadFileError(self.adapter.path, message, "save it again with peft's save_pretrained")
        for key, module in trained.items():
            ids, table = tables.token_ids(self.options, module), self.tensors[key]
            self.tensors[key] = tables.with_rows(table, rows[module], ids, self.adapter)
            if key in self.base.tables[:1]:  # peft gives the embedding's rows to a tied head, and saves them once
                followers = [other for other in self._tied_to(key) if other not in trained]
                self.tensors |= {other: self.tensors[key] for other in followers if self.tensors[other] is table}

    def _take_factors(self, module: str, part: Parts) -> None:
        targets = self.options.target_parameters
        bare = adapted_parameter(module, targets, self.before) if targets else None
        key = self._key(bare or f"{module}.weight")
        if bare and len(self.tensors[key].shape) == 3:
            self.tensors[key] = self._merged_experts(key, part)
            return
        self.tensors[key] = matrix = self._merged_matrix(key, bare or module, part)
        if "B.bias" in part:
            if (bias := self.base.keys.get(f"{module}.bias", f"{module}.bias")) not in self.before:
                raise InputError(
                    f"an adapter with `lora_bias` cannot be merged into {module}, which has no bias",
                    "run it unmerged, with peft",
                )
            self.tensors[bias] = merged_bias(self.tensors[bias], part["B.bias"], matrix.factors.scale)

    def _merged_matrix(self, key: str, module: str, part: Parts) -> MergedMatrix:
        base, embedding = self.tensors[key], "embedding_A" in part
        left, right = (part["embedding_B"], part["embedding_A"]) if embedding else (part["B"], part["A"])
        if len(right.shape) != 2 or (embedding and not self._looks_up_its_input(module)):
            message = f"an adapter on {module} cannot be merged here: that is no plain linear layer or embedding"
            raise InputError(message, USE_PEFT)
        rank, shape = self.options.rank(module), (left.shape[0], right.shape[1])
        # peft keeps one `fan_in_fan_out`, that of the last layer that it adapted, so the layer's own class goes first.
        guess = self.options.fan_in_fan_out if shape[0] == shape[1] else base.shape != shape
        transposed = embedding or self.base.in_by_out.get(key, guess)
        if left.shape[1:] != right.shape[:1] or base.shape != (shape[::-1] if transposed else shape):
            self._wrong_base(
                f"the adapter of {module} is for a weight of shape {list(shape)}, and {key} is {list(base.shape)}"
            )
        borrowed = self.options.ensure_weight_tying and key in self.base.tables  # the embedding's factors
        if right.shape[0] != rank and not borrowed:
            message = f"the adapter of {module} has rank {right.shape[0]}, and its config says {rank}"
            raise BadFileError(self.adapter.path, message, "give it the adapter_config.json that it was saved with")
        factors = Factors(left, right, self.options.scale(module, rank), transposed)
        return MergedMatrix(**like(base), base=base, factors=factors, magnitude=part.get("magnitude_vector"))

    def _looks_up_its_input(self, module: str) -> bool:
        """Say whether an embedding is indexed by its input, as peft's adapter is. OPT's positions are not."""
        if f"{module}.weight" not in self.base.keys:
            return True
        layer = self.base.model.get_submodule(module)
        return type(layer).forward is nn.Embedding.forward or hasattr(layer, "embed_scale")

    def _merged_experts(self, key: str, part: Parts) -> StoredTensor:
        base, left, right = self.tensors[key], part["B"], part["A"]
        (rank, rest), shape = divmod(right.shape[0], base.shape[0]), (left.shape[0], right.shape[-1])
        transposed = self.base.in_by_out[key] if shape[0] == shape[1] else base.shape[1:] != shape
        if rest or left.shape[1:] != right.shape[:1] or base.shape[1:] != (shape[::-1] if transposed else shape):
            self._wrong_base(f"the adapter of {key} does not go with its shape, {list(base.shape)}")
        factors = Factors(left, right, self.options.scale(key, rank), transposed)
        return MergedExperts(**like(base), base=base, factors=factors)

    def _unties(self) -> bool:
        """Say whether tensors that the base ties have come to differ."""
        changed = [key for key, tensor in self.tensors.items() if tensor is not self.before[key]]
        if self.base.model is None and len(self.base.tables) == 1 and self.base.tables[0] in changed:
            message = f"{self.adapter.path} changes {self.base.tables[0]}, which the model's own code may tie"
            raise InputError(message, "run it unmerged, with peft")
        return any(self.tensors[other] is not self.tensors[key] for key in changed for other in self._tied_to(key))

    def _unadapted(self, frozen: dict[str, StoredTensor]) -> list[str]:
        """Return a warning of the layers that the config trains and the file has nothing for, as peft gives one."""
        lacking = []
        for name, layer in self.base.model.named_modules() if self.base.model else ():
            if (key := self.base.keys.get(f"{name}.weight")) is None:
                continue
            targeted = isinstance(layer, nn.Linear | nn.Embedding | Conv1D) and self.options.targets(name)
            if targeted and self.tensors[key] is frozen[key]:
                lacking.append(name)
            if matches(name, self.options.modules_to_save) and self.tensors[key] is self.before[key]:
                lacking.append(name)
        return [f"{self.adapter.path} holds nothing for {listed(lacking)}, which its config trains."] if lacking else []
