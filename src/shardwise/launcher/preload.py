"""Imports the heavy modules once, in the fork server, so that each rank starts in milliseconds and shares them."""

import gc
import os
import signal
from contextlib import suppress
from importlib import import_module

# A signal to the whole process group must not end the server while ranks save. It leaves with the launcher.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts CUDA, which does not survive a fork

for name in ("torch", "transformers.models.llama.modeling_llama", "shardwise.engine.build"):
    with suppress(Exception):  # a rank that needs the module reports what is wrong with it
        import_module(name)
gc.freeze()  # or each rank's collector copies every page
