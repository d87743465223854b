"""Files from the Hugging Face Hub, with errors that say what to do."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from shardwise.models.presets import presets
from shardwise.spec.errors import InputError, nearest
from shardwise.spec.model import Model

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
# In order of preference. Repositories often hold the same weights several times over.
_WEIGHTS = [
    "model*.safetensors",
    "adapter_model.safetensors",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "*.safetensors",
]


def hub_file(hub_id: str, name: str, revision: str | None) -> Path | None:
    """One file of a repository that can be reached, or None if it has no such file."""
    from huggingface_hub import errors, hf_hub_download

    with _explained(hub_id, revision):
        try:
            return Path(hf_hub_download(hub_id, name, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None


def fetch(model: Model, *, weights: bool) -> Path:
    """The local folder with a model's config and tokenizer, and its weights if asked. Downloads what is missing."""
    if model.location is None:
        raise InputError(
            f"{model.id.name} is only a config: it has no weights and no tokenizer",
            "give a Hub id or a folder that holds them",
        )
    if Path(model.location).is_dir():
        return Path(model.location)
    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + ["*.py"] * model.trust_remote_code
    for extra in [[pattern] for pattern in _WEIGHTS] if weights else [[]]:
        with _explained(model.location, model.revision):
            folder = Path(
                snapshot_download(
                    model.location, revision=model.revision, allow_patterns=patterns + extra, ignore_patterns="*/*"
                )
            )
        if not extra or any(fnmatch(file.name, extra[0]) for file in folder.iterdir()):
            return folder
    raise InputError(
        f"{model.location} has no safetensors or .bin weights", "give a repository that transformers loads"
    )


def unknown_model(name: str, cause: str) -> InputError:
    known = [*presets(), *(hub_id for preset in presets().values() for hub_id in preset.hub)]
    close = nearest(name, known)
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
        reason = (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[0][:160]
        close = nearest(hub_id.partition("/")[2], presets())
        guess = f" The nearest preset is `{close[0]}`." if close else ""
        hint = f"check the name and the connection; for a gated or private model, {login}. {offline}.{guess}"
        raise InputError(f"cannot get {hub_id} from the Hub: {reason}", hint) from error
