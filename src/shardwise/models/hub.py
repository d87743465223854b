"""Fetches files from the Hugging Face Hub, with errors that say what to do."""

import contextlib
import os
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

from shardwise.models.presets import presets
from shardwise.models.weight_files import checkpoint_files
from shardwise.spec.errors import InputError, nearest
from shardwise.spec.model import Model

_LISTING_SECONDS = 3
_PATIENT_SECONDS = 20
_RANGE_BYTES = 4 * 2**20
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
# In order of preference. Repositories often hold the same weights several times over.
_WEIGHTS = [
    "model.safetensors",
    "model-*.safetensors",
    "adapter_model.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.safetensors",
]


def hub_file(hub_id: str, name: str, revision: str | None, **options: Any) -> Path | None:
    """Fetch one file of a Hub repository, or return None if it has no such file. `options` go to the Hub client."""
    from huggingface_hub import errors, hf_hub_download

    with _explained(hub_id, revision):
        try:
            return Path(hf_hub_download(hub_id, name, revision=revision, **options))
        except errors.RemoteEntryNotFoundError:
            return None


def hub_weight_bytes(hub_id: str, revision: str | None) -> int | None:
    """Return the size of a repository's safetensors files, from one request, or None if the Hub does not answer."""
    try:
        sizes = hub_sizes(hub_id, revision, seconds=_LISTING_SECONDS)
    except InputError:  # the config is at hand, and gives the size too
        return None
    return sum(sizes[name] for name in checkpoint_files(sizes)) or None


def hub_sizes(hub_id: str, revision: str | None, *, seconds: float = _PATIENT_SECONDS) -> dict[str, int]:
    """Return the size of each file in a repository."""
    from huggingface_hub import model_info

    with _explained(hub_id, revision):
        files = model_info(hub_id, revision=revision, files_metadata=True, timeout=seconds).siblings
    return {file.rfilename: file.size for file in files or () if file.size}


def hub_chunks(hub_id: str, name: str, revision: str | None) -> Iterator[bytes]:
    """Yield a file's bytes from its start, and ask for each range only once the one before has been used."""
    from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    start, is_ranged = 0, True
    while is_ranged:
        with _explained(hub_id, revision):
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + _RANGE_BYTES - 1}"}
            url = hf_hub_url(hub_id, name, revision=revision)
            with get_session().stream("GET", url, headers=headers, timeout=_PATIENT_SECONDS) as response:
                hf_raise_for_status(response)
                yield from response.iter_bytes()
                is_ranged = response.status_code == HTTPStatus.PARTIAL_CONTENT
        start += _RANGE_BYTES


def fetch(model: Model, *, weights: bool, **options: Any) -> Path:
    """Return the local folder with a model's config, tokenizer and, if asked, weights. Download what is missing."""
    if model.location is None:
        raise InputError(
            f"{model.id.name} is only a config: it has no weights and no tokenizer",
            "give a Hub id or a folder that holds them",
        )
    if Path(model.location).is_dir():
        return Path(model.location)
    from huggingface_hub import snapshot_download

    with _without_bars():
        commit = _commit_of_config(model.location, model.revision, options)

    def download(patterns: list[str]) -> Path:
        assert model.location
        with _explained(model.location, model.revision):
            folder = snapshot_download(
                model.location,
                revision=commit or model.revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                **options,
            )
        return Path(folder)

    with _without_bars():
        folder = download(_SMALL_FILES + (["*.py"] if model.trust_remote_code else []))
    if not weights:
        return folder
    for pattern in sorted(_WEIGHTS, key=lambda pattern: not any(folder.glob(pattern))):  # what is cached comes first
        with _without_bars() if _is_cached(folder, pattern) else contextlib.nullcontext():
            folder = download([pattern])
        if any(folder.glob(pattern)):
            return folder
    raise InputError(f"{model.location} has no safetensors or .bin weights", "give one that transformers loads")


def _commit_of_config(hub_id: str, revision: str | None, options: dict[str, Any]) -> str | None:
    """Find the commit that all files must come from. A mirror may list a newer one than it serves."""
    try:
        config = hub_file(hub_id, "config.json", revision, **options)
    except InputError:  # offline, an adapter or a tokenizer is cached without one
        return None
    return config.parent.name if config else None


def _is_cached(folder: Path, pattern: str) -> bool:
    names = [file.name for file in folder.glob(pattern)]
    shards = re.search(r"-of-(\d+)", " ".join(names))
    return len(names) >= (int(shards[1]) if shards else 1)


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ or are_progress_bars_disabled():  # the user has decided
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def unknown_model(name: str, cause: str) -> InputError:
    known = [*presets(), *(hub_id for preset in presets().values() for hub_id in preset.hub)]
    tagged = name.lower().replace(":", "-")  # Ollama's names, such as qwen3:30b
    close = [each for each in presets() if ":" in name and each.startswith(tagged)] or nearest(name, known)
    guess = f"did you mean `{close[0]}`? " if close else ""
    return InputError(
        cause, f"{guess}Give a preset (`shardwise models` lists them), a Hub id, a folder or a config.json"
    )


@contextlib.contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    offline = "For answers without it, use a preset (`shardwise models`) or a local config.json"
    try:
        yield
    except errors.GatedRepoError as error:
        hint = f"accept its terms at https://huggingface.co/{hub_id}, then {login}. {offline}"
        raise InputError(f"{hub_id} is gated, and this machine has no access to it", hint) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{hub_id} has no revision {revision!r}", "give a branch, tag or commit of it") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        cause = f"no model {hub_id!r} here or on the Hub (if it is private, {login})"
        raise unknown_model(hub_id, cause) from error
    except InputError:
        raise
    except Exception as error:  # the Hub client lets its transport's own errors through
        reason = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][:300]
        close = nearest(hub_id.partition("/")[2], presets())
        guess = f" The nearest preset is `{close[0]}`." if close else ""
        hint = f"check the name and the connection; for a gated or private model, {login}. {offline}.{guess}"
        raise InputError(f"cannot get {hub_id} from the Hub: {reason}", hint) from error
