"""Gives checked access to a config's values, with transformers' defaults for absent keys."""

from collections.abc import Collection, Mapping
from typing import Any

from shardwise.spec.errors import InputError, shown
from shardwise.spec.limits import MAX_DIMENSION, MAX_LAYERS

# Keys with an entry for each layer.
_PER_LAYER_KEYS = (
    "layer_types",
    "layers_block_type",
    "hybrid_override_pattern",
    "mlp_layer_types",
    "indexer_types",
    "index_topk_pattern",
    "no_rope_layers",
)
_OLD_LAYER_TYPES = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
}


class NotDescribedError(Exception):
    """The config turns on something that its family's description leaves out, so the model has to be traced."""


def with_values(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config with `changes` to its language model, which may be nested. None removes a key."""
    changed = dict(config)
    nested = isinstance(config.get("text_config"), dict)
    if nested:
        changed["text_config"] = with_values(config["text_config"], changes)
    for key, value in changes.items():
        if value is None:
            changed.pop(key, None)
        elif key in config or key == "tie_word_embeddings" or not nested:
            changed[key] = value
    return changed


def per_layer_lists(config: Mapping[str, Any], key: str, value: object) -> dict[str, Any]:
    """Return the lists with an entry for each layer, cut or repeated to follow a change of the config's depth."""
    if key != "num_hidden_layers" or type(value) is not int or not 0 < value <= MAX_LAYERS:
        return {}
    lists = {name: config.get(name) for name in _PER_LAYER_KEYS}
    return {name: (kinds * value)[:value] for name, kinds in lists.items() if kinds and isinstance(kinds, list | str)}


class Config:
    """A config checks values as they are read. `assumed` gathers the defaults used, and `read` the keys asked for."""

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any], aliases: Mapping[str, str], origin: str
    ) -> None:
        self.values = dict(values)
        self.defaults = defaults
        self.origin = origin
        self.assumed: dict[str, Any] = {}
        self.prefix = ""  # of its keys in `assumed`
        self.path = ""  # before its keys in `--set`
        self.read: set[str] = set(aliases)
        for alias, key in aliases.items():  # as in transformers, the other spelling wins
            if values.get(alias) is not None:
                self.values[key] = values[alias]

    def nested(self, key: str, defaults: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> "Config":
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.fault(key, values, "an object")
        inner = Config(values, defaults, aliases or {}, f"`{key}` of {self.origin}")
        inner.assumed, inner.read, inner.path = self.assumed, self.read, f"{self.path}{key}."
        return inner

    def text_model(self, defaults: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> "Config":
        """Return `text_config`, in a model whose top level alone says whether the head is tied."""
        inner = self.nested("text_config", defaults, aliases)
        inner.values["tie_word_embeddings"] = False
        return inner

    def tower(self, key: str, defaults: Mapping[str, Any], aliases: Mapping[str, str] | None = None) -> "Config":
        """Return the config of a vision or audio tower, whose keys are spelled like the text model's."""
        inner = self.nested(key, defaults, aliases)
        inner.prefix = f"{key}."
        return inner

    def fault(self, key: str, value: object, expected: str) -> InputError:
        return InputError(
            f"`{key}` is {shown(value)} in {self.origin}, but must be {expected}",
            f"mend the config, or override it with --set {self.path}{key}=VALUE",
        )

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.values[key] if key in self.values else self.defaults.get(key, default)

    def optional(self, key: str, *, least: int = 1, most: int = MAX_DIMENSION) -> int | None:
        """Return a whole number, or None where the config, or failing that the family's default, has none."""
        value = self.get(key)
        if value is None:
            return None
        if key not in self.values:
            self.assumed[self.prefix + key] = value
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise self.fault(key, value, f"a whole number of at least {least}")
        if value > most:
            raise self.fault(key, value, f"within the limit of {most:,}")
        return value

    def size(self, key: str, derived: int | None = None, *, least: int = 1, most: int = MAX_DIMENSION) -> int:
        """Return a whole number. `derived` stands in for an absent or null one."""
        value = self.optional(key, least=least, most=most)
        if value is not None:
            return value
        if derived is None:
            raise InputError(
                f"{self.origin} gives no `{key}`, and there is no default to take its place",
                f"add it to the config, or give --set {self.path}{key}=VALUE",
            )
        if derived < least:
            raise self.fault(key, derived, f"a whole number of at least {least}")
        self.assumed[self.prefix + key] = derived
        return derived

    def depth(self, key: str) -> int:
        return self.size(key, most=MAX_LAYERS)

    def numbers(self, key: str) -> list[int] | None:
        """Return a list of whole numbers, such as those of some layers, or None where there is none."""
        value = self.get(key)
        if value is not None and not (isinstance(value, list) and all(isinstance(item, int) for item in value)):
            raise self.fault(key, value, "a list of whole numbers")
        return value

    def layer_kinds(self, key: str, depth: int | None, known: Collection[str]) -> list[str] | None:
        """Return the kind of each layer under its present name, or None where the config lists none."""
        listed = self.get(key)
        if listed is None:
            return None
        if not isinstance(listed, list) or not 0 < len(listed) <= MAX_LAYERS or len(listed) != (depth or len(listed)):
            raise self.fault(key, listed, f"a list with an entry for each of the {f'{depth} ' if depth else ''}layers")
        kinds = [_OLD_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
        if not set(kinds) <= set(known):
            raise NotDescribedError(key)
        return kinds

    def spelled_kinds(self, key: str, letters: Mapping[str, str]) -> list[str] | None:
        """Return the kind of each layer from a string with a letter for each, or None where there is none."""
        pattern = self.get(key)
        if pattern is None:
            return None
        if not isinstance(pattern, str) or not 0 < len(pattern) <= MAX_LAYERS or not set(pattern) <= set(letters):
            raise self.fault(key, pattern, f"a string with one of {' '.join(letters)} for each layer")
        return [letters[letter] for letter in pattern]

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (None, True, False):
            raise self.fault(key, value, "true or false")
        return bool(value)

    def tied(self, default: bool = False) -> bool:
        if "tie_word_embeddings" not in self.values:
            self.assumed["tie_word_embeddings"] = self.defaults.get("tie_word_embeddings", default)
        return self.flag("tie_word_embeddings", default)

    def fraction(self, key: str, default: float = 0.0) -> float:
        value = self.get(key, default)
        if value is None:
            return default
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise self.fault(key, value, "a number from 0 to 1")
        return float(value)

    def text(self, key: str, default: str) -> str:
        value = self.get(key, default)
        if not isinstance(value, str | None):
            raise self.fault(key, value, "a name")
        return value or default

    def head_size(self, hidden_key: str, heads_key: str) -> int:
        """Return the head dimension, in a family whose number of heads must divide its hidden size."""
        self.require_multiple(hidden_key, self.size(hidden_key), heads_key, self.size(heads_key))
        return self.size(hidden_key) // self.size(heads_key)

    def require_multiple(self, key: str, value: int, divisor_key: str, divisor: int) -> None:
        if value % divisor:
            raise self.fault(key, value, f"a multiple of `{divisor_key}`, which is {divisor}")

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.get(key):
                raise NotDescribedError(key)
