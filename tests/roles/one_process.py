"""Extract, explain and score twice over, and report what was loaded and what memory is held.

Usage: one_process.py BASE VERBALIZER RECONSTRUCTOR LAYER REPORT
"""

import collections
import sys
from unittest import mock

import psutil
import torch

from nla_megatron import Extractor, Reconstructor, Verbalizer
from nla_megatron.compat.devices import prepare_machine
from nla_megatron.runtime.memory import release_memory
from nla_megatron.weights import loading

TEXT = "The Eiffel Tower is in Paris."
CHAT = [{"role": "user", "content": "Where is it?"}]


def memory():
    if torch.cuda.is_available():
        return torch.cuda.memory_reserved()
    return psutil.Process().memory_info().rss


def import_everything():
    """So that the first reading of memory counts the code."""
    prepare_machine()
    import nla_megatron.generation.engine  # noqa: F401

    release_memory()


def study(base, av, ar, layer):
    import_everything()
    before = memory()
    extractor = Extractor(base, layer=int(layer), dtype=torch.float32)
    verbalizer = Verbalizer(av, dtype=torch.float32)
    with Reconstructor(ar, dtype=torch.float32) as reconstructor:
        read = extractor.extract(TEXT)
        texts = verbalizer.explain(read.vectors, max_new_tokens=6, seed=0)
        first = read.vectors, texts, reconstructor.score(texts, read.vectors).cosine
        cosines = reconstructor.score(texts, read.vectors).cosine
        texts = verbalizer.explain(read.vectors, max_new_tokens=6, seed=0)
        chat, second = extractor.extract(CHAT), (extractor.extract(TEXT).vectors, texts, cosines)
        held = memory()
    extractor.close()
    verbalizer.close()
    # The roles are still here, and must hold nothing.
    return {
        "first": first,
        "second": second,
        "chat": chat.vectors,
        "memory": (before, held, memory()),
    }


if __name__ == "__main__":
    *arguments, report = sys.argv[1:]
    loads, load = collections.Counter(), loading.load_weights

    def counted(chunks, source, architecture):
        loads[source.name] += 1
        load(chunks, source, architecture)

    with mock.patch.object(loading, "load_weights", counted):
        found = study(*arguments)
    torch.save(found | {"loads": dict(loads)}, report)
