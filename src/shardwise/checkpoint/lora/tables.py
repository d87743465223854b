"""Merges what an adapter does to the embedding and the head: another vocabulary, and single trained tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from shardwise.checkpoint.contents import Weights
from shardwise.checkpoint.errors import BadFileError, listed
from shardwise.checkpoint.lora.base import AdapterBase, vocabulary_of
from shardwise.checkpoint.lora.options import AdapterOptions
from shardwise.checkpoint.tensors import Index, Joined, StoredTensor, like

_SAVE_THE_TABLES = "save it with both the embedding and the head in `modules_to_save`, or resize and save the base"


def resized(
    tensors: Mapping[str, StoredTensor], base: AdapterBase, adapter: Weights
) -> tuple[dict[str, StoredTensor], int | None]:
    """Return the tables for the adapter's vocabulary and its size, if `resize_token_embeddings` changed that."""
    if not base.tables:
        return {}, None
    before = base.weights.tensors
    saved = [tensors[key] for key in base.tables if tensors[key] is not before[key]]
    old = before[base.tables[0]].shape[0]
    new = next((table.shape[0] for table in saved if table.shape), None) or vocabulary_of(adapter.config)
    if new in (None, old, vocabulary_of(base.weights.config)):
        return {}, None
    unsaved = [key for key in base.tables if tensors[key] is before[key]]
    if unsaved and new > old:
        raise BadFileError(
            adapter.path,
            f"{adapter.path} was trained with {new:,} tokens and its base has {old:,}, "
            f"but it lacks the new rows of {listed(unsaved)}",
            _SAVE_THE_TABLES,
        )
    return {key: _first_rows(before[key], new) for key in unsaved}, new


def _first_rows(table: StoredTensor, count: int) -> StoredTensor:
    pieces = (((0,) * len(table.shape), table),)
    return Joined(shape=(count, *table.shape[1:]), dtype=table.dtype, file=table.file, pieces=pieces)


def token_ids(options: AdapterOptions, module: str) -> list[int]:
    """Return the tokens that are trained in `module`. One that is not named follows the embedding it is tied to."""
    ids = options.trainable_token_indices
    if isinstance(ids, list):
        return ids
    return next((ids[name] for name in ids if module.endswith(name)), next(iter(ids.values()), []))


def with_rows(table: StoredTensor, rows: StoredTensor, ids: list[int], adapter: Weights) -> StoredTensor:
    """Return the table with peft's trainable tokens in the place of its own rows."""
    if rows.shape != (len(ids), *table.shape[1:]):
        message = f"{adapter.path} has trained tokens of shape {list(rows.shape)} for {len(ids)} rows of a table"
        raise BadFileError(adapter.path, f"{message} of shape {list(table.shape)}", "check its config and its base")
    if outside := [token for token in ids if not 0 <= token < table.shape[0]]:
        message = f"{adapter.path} trains the token {outside[0]:,}, and its base has {table.shape[0]:,} tokens"
        raise BadFileError(adapter.path, message, "save it with `save_embedding_layers=True`")
    return _PatchedTable(**like(table), table=table, rows=rows, ids=ids)


@dataclass(frozen=True, eq=False, kw_only=True)
class _PatchedTable(StoredTensor):
    table: StoredTensor
    rows: StoredTensor
    ids: list[int]

    def _read_into(self, out: torch.Tensor, start: Index) -> None:
        self.table.read_into(out, start)
        rows = self.rows.read((slice(None), slice(start[1], start[1] + out.shape[1])), self.dtype)
        for token, row in zip(self.ids, rows, strict=True):
            if start[0] <= token < start[0] + len(out):
                out[token - start[0]] = row
