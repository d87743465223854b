"""Says whether a model's name stands for a job file. Every command asks, so this imports next to nothing."""

import re

from shardwise.models.gguf.names import local_path

_PEEK_BYTES = 2**16
_JOB_KEY = re.compile(
    rb'(?:^|")(?:base_model|model_name_or_path|zero_optimization|per_device_train_batch_size|distributed_type)"?\s*:',
    re.MULTILINE,
)
_CONFIG_KEY = re.compile(rb'"(?:architectures|vocab_size|hidden_size|peft_type)"\s*:')


def names_job(name: str) -> bool:
    """Say whether this is YAML, or a file with a trainer's keys and none of a model's config."""
    path = local_path(name)
    if name.lower().endswith((".yml", ".yaml")):
        return not (path and path.is_dir())
    if path is None or path.name == "config.json" or not path.is_file():  # a pipe can be read only once
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_PEEK_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")  # in any UTF
    except OSError:
        return False
    return bool(_JOB_KEY.search(start)) and not _CONFIG_KEY.search(start)
