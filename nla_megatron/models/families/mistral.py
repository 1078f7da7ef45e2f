"""Mistral: a Llama with a sliding window, on all blocks or on some."""

from nla_megatron.models.config_options import Options
from nla_megatron.models.families import llama
from nla_megatron.models.family import Family, Flags


def flags(config: Options) -> Flags:
    windows = llama.windows if config["layer_types"] else llama.one_window
    return llama.flags(config) | windows(config)


FAMILY = Family(flags, llama.OUTER, llama.BLOCK)
