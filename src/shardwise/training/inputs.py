"""Finds and checks everything that a run reads, before any rank starts."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from shardwise.checkpoint.store.saver import model_assets
from shardwise.checkpoint.weights import open_weights
from shardwise.console import progress, warn
from shardwise.inference.prompts import load_tokenizer
from shardwise.launcher.launch import is_main
from shardwise.modeling.skeleton import build_skeleton, transformers_config
from shardwise.models.hub import fetch
from shardwise.spec.commands.training import DataRules
from shardwise.spec.errors import InputError
from shardwise.spec.files import PathLike, read_json
from shardwise.spec.model import Model
from shardwise.spec.units import MiB
from shardwise.training.data.encoder import Encoder
from shardwise.training.data.samples import Corpus, prepare_corpus
from shardwise.training.data.sources import DataSource
from shardwise.training.data.version_1 import Version1Encoder

GENERATION_FILE = "generation_config.json"

_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FROM_SCRATCH = "to start from random weights, say --from-scratch"


class Inputs:
    """The inputs give a run its model's files. `tokenizer` names a folder or Hub id to take the tokenizer from."""

    def __init__(self, model: Model, tokenizer: PathLike | None) -> None:
        self.model = model
        self.folder = fetch(model, weights=False) if model.location else None
        self.config = transformers_config(model, self.folder)
        self._tokenizer_name = tokenizer
        masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if self.config.is_encoder_decoder or (masked and not getattr(self.config, "is_decoder", False)):
            raise InputError(
                f"`train` teaches a model to predict the next token, and {model.id.model_type} is not a decoder",
                "give a decoder-only model; `estimate` and `measure` do take this one",
            )

    @property
    def lasting_name(self) -> str | None:
        """Return a name that finds the model again from any working folder."""
        location = self.model.location
        return str(Path(location).resolve()) if location and Path(location).is_dir() else location

    def weights(self) -> Path:
        """Fetch and check the weights to start from. Missing ones never turn into random ones."""
        try:
            weights = open_weights(fetch(self.model, weights=True))
        except InputError as error:
            error.hint = "; or, ".join(filter(None, (error.hint, _FROM_SCRATCH)))
            raise
        if is_main():
            for warning in weights.warnings:
                warn(warning)
        return weights.path

    def corpus(self, sources: Sequence[DataSource], rules: DataRules, label: str) -> Corpus:
        def encoder() -> Encoder:
            tokenizer = self._required_tokenizer()
            end_ids = [*self.end_ids, *_as_list(tokenizer.eos_token_id)]
            return (Version1Encoder if rules.version == 1 else Encoder)(tokenizer, end_ids, rules)

        with progress(label, unit="tokens", enabled=is_main()) as bar:
            return prepare_corpus(sources, encoder, self.config.get_text_config().vocab_size, bar.advance)

    def assets(self, stop_ids: Sequence[int]) -> dict[str, bytes]:
        """Return the files that make saved weights a model that can be used, and that stops at `stop_ids` too."""
        model = build_skeleton(self.config, trust_remote_code=self.model.trust_remote_code)
        model.config.architectures = [type(model).__name__]
        assets = model_assets(model.config, self.tokenizer)
        # Copied, not parsed: transformers refuses to save some that it has published.
        extras = [self._generation_file] if self._generation_file else []
        if self.folder and self.model.trust_remote_code:
            extras += self.folder.glob("*.py")
        assets |= {file.name: file.read_bytes() for file in extras if file.is_file()}
        if added := [number for number in stop_ids if number not in self.end_ids]:
            settings = self._generation_settings | {"eos_token_id": [*self.end_ids, *added]}
            settings.pop("_from_model_config", None)  # or transformers may take the model's own again
            assets[GENERATION_FILE] = json.dumps(settings, indent=2).encode()
        return assets

    @cached_property
    def _generation_file(self) -> Path | None:
        if self.folder is None:
            return None
        if (own := self.folder / GENERATION_FILE).is_file():
            return own
        with suppress(InputError):  # loading reports what is wrong with the weights
            return open_weights(self.folder, verify=False).asset(GENERATION_FILE)  # an adapter's base's, or a step's
        return None

    @cached_property
    def _generation_settings(self) -> dict[str, Any]:
        """Return what `generate` would go by: the model's file of settings, or else its config's token ids."""
        if file := self._generation_file:
            return read_json(file, "generation config", limit_bytes=MiB)
        configs = (self.config.get_text_config(), self.config)
        found = ((name, getattr(config, name, None)) for config in configs for name in _TOKEN_SETTINGS)
        return {name: value for name, value in found if value is not None}

    @property
    def end_ids(self) -> list[int]:
        return _as_list(self._generation_settings.get("eos_token_id"))

    @cached_property
    def tokenizer(self) -> Any:
        """Load the tokenizer that was named, or else the model's own. Return None if the model has none."""
        trusted = self.model.trust_remote_code
        if self._tokenizer_name is None:
            return self.folder and load_tokenizer(self.folder, trust_remote_code=trusted)
        name = str(Path(self._tokenizer_name).expanduser())
        folder = fetch(self.model.replace(location=name, revision=None), weights=False)
        if (tokenizer := load_tokenizer(folder, trust_remote_code=trusted)) is None:
            raise InputError(f"{name} holds no tokenizer", "give --tokenizer a folder or Hub id with a tokenizer.json")
        return tokenizer

    def _required_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InputError(
                f"{self.model.id.name} has no tokenizer, and the data is text",
                "name one with --tokenizer, or give a .npy of token ids",
            )
        return self.tokenizer


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())
