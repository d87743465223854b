"""Reads a job file's YAML or JSON as plain values, within limits. Nothing in it is run."""

import json
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from shardwise.spec.errors import InputError
from shardwise.spec.files import read_json, read_limited
from shardwise.spec.limits import MAX_JOB_BYTES, MAX_JOB_VALUES

_WHAT = "job file"


def read_values(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return plain(read_json(path, _WHAT, limit_bytes=MAX_JOB_BYTES), path)
    data = read_limited(path, _WHAT, limit_bytes=MAX_JOB_BYTES)
    # Only comments and prompts are likely to be in another code page, and neither matters here.
    documents = _yaml_documents(data.decode(json.detect_encoding(data), errors="replace"), path)
    if not documents:
        raise InputError(f"the {_WHAT} {path} is empty", "give the file that you train with")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"the {_WHAT} {path} is not one mapping of keys", "it must be lines of `key: value`")
    return plain(documents[0], path)


def _yaml_documents(text: str, path: Path) -> list[Any]:
    import yaml

    class CountingLoader(yaml.SafeLoader):  # type: ignore[misc]
        merged = 0

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            super().flatten_mapping(node)  # `<<` copies what it names, before `plain` could count it
            self.merged += len(node.value)
            if self.merged > MAX_JOB_VALUES:
                raise _too_many(path)

    try:
        return [document for document in yaml.load_all(text, CountingLoader) if document is not None]
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        place = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"the {_WHAT} {path} is not plain YAML{place}: {error.problem}",
            "mend it there: indent with spaces, quote a value that has `: ` in it, and use no Python tags",
        ) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:  # PyYAML lets these out
        reason = str(error).partition("\n")[0]
        raise InputError(f"the {_WHAT} {path} is not YAML text ({reason})", "save it as YAML in UTF-8") from error


def plain(values: Mapping[Any, Any], origin: object) -> dict[str, Any]:
    """Return a copy in which each alias is spelt out, so that an edit changes one place."""
    left = MAX_JOB_VALUES

    def copied(value: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise _too_many(origin)
        if isinstance(value, Mapping):
            return {str(key): copied(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [copied(item) for item in value]
        return value.value if isinstance(value, Enum) else value

    try:
        return dict(copied(values))
    except RecursionError:
        raise _too_many(origin) from None


def _too_many(origin: object) -> InputError:
    return InputError(
        f"{origin} nests too deeply, or holds over {MAX_JOB_VALUES:,} values with its aliases spelt out",
        "check that this is the job file, and that no alias names itself",
    )
