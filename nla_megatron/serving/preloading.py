"""Imported by the one process that the server's others are forked from, and by nothing else."""

import ctypes
import gc
import logging
import os
import signal
from importlib import import_module

from nla_megatron.console import silenced

_PR_SET_PDEATHSIG = 1
_MODULES = (
    "nla_megatron.serving.front_end",
    "nla_megatron.serving.routes",
    "megatron.core.inference.engines.dynamic.coordinator",
    "megatron.core.inference.text_generation_server.dynamic_text_gen_server.text_generation_server",
    "transformers.tokenization_utils_tokenizers",
)

# It ends with its rank, and outlives a signal to the process group: it reports the others' ends.
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

gc.disable()  # a quarter of the time to import Megatron is collection
with silenced():
    for _name in _MODULES:
        import_module(_name)
logging.disable(logging.INFO)  # each front end would list its settings
gc.freeze()
gc.enable()
