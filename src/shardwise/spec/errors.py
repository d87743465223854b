"""Defines the errors that users see. Each carries the command's exit status and, where one exists, a way out."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any, NamedTuple


class ShardwiseError(Exception):
    """All our errors derive from this one. `message` names the cause, and `hint` says what would work."""

    exit_status = 4

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n\nhint: {self.hint}" if self.hint else self.message


class InputError(ShardwiseError, ValueError):
    """This error says that a flag, file or argument cannot be used."""

    exit_status = 2


class MissingExtraError(InputError):
    """The request needs packages that are not installed."""


class DoesNotFitError(ShardwiseError):
    """A run was stopped before loading because it is predicted not to fit. `answer` holds the figures and fixes."""

    exit_status = 1

    def __init__(self, message: str, hint: str | None = None, answer: Any = None) -> None:
        super().__init__(message, hint)
        self.answer = answer


class RunError(ShardwiseError):
    """The input was fine, but the run failed."""


class Shortage(NamedTuple):
    """A shortage holds a GPU's figures at the moment that it ran out of memory."""

    gpu: int
    total_bytes: int
    reached_bytes: int  # live tensors, with the one that found no room
    other_bytes: int  # in use beside them: the context, fragmentation and other programs


class GpuMemoryError(RunError):
    """A GPU ran out of memory. `shortage` has the figures, where torch gave any."""

    def __init__(
        self, message: str, hint: str | None = None, *, rank: int | None = None, shortage: Shortage | None = None
    ) -> None:
        super().__init__(message, hint)
        self.rank = rank
        self.shortage = shortage


_EXTRAS = {"run": ("torch", "transformers", "accelerate", "peft"), "report": ("plotly", "jinja2")}


def require_extra(extra: str, purpose: str) -> None:
    """Raise, naming the install line, unless the packages of `extra` are present. Imports none of them."""
    missing = [name for name in _EXTRAS[extra] if find_spec(name) is None]
    if missing:
        raise MissingExtraError(
            f"{purpose} needs the `{extra}` extra ({', '.join(missing)} not installed)", install_line(extra)
        )


def install_line(extra: str) -> str:
    """Return the pip command that adds an extra, from the same place that this copy was installed from."""
    import json
    import shlex
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("shardwise").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    requirement = f"shardwise[{extra}]"
    if "url" in origin:
        vcs = origin.get("vcs_info")
        requirement += " @ " + (f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"])
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(requirement)}"


def nearest(value: str, known: Iterable[str]) -> list[str]:
    """Return up to three known names that `value` may be a typo of, best first."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    return [by_lower[name] for name in get_close_matches(value.lower()[:200], by_lower, n=3, cutoff=0.6)]


def unknown(what: str, value: object, known: Iterable[str], listing: str | None = None) -> InputError:
    """Make the error for a name that is not among `known`. `listing` says where to see them, if they are many."""
    names = list(known)
    close = nearest(str(value), names)
    guess = f"did you mean `{close[0]}`? " if close else ""
    return InputError(f"unknown {what} {shown(value)}", guess + (listing or f"Choose from: {', '.join(names)}"))


def shown(value: object, limit: int = 80) -> str:
    """Format a user's value for a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."
