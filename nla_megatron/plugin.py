"""`install()`: what the launcher does before it runs a script."""

import functools

from nla_megatron.compat.devices import log_as_megatron_does, prepare_machine
from nla_megatron.compat.version import COMMAND_VERSIONS, megatron_version
from nla_megatron.console import speak_as_a_command
from nla_megatron.runtime.failure import watch_other_nodes


@functools.cache
def install() -> None:
    """Teach Megatron the `--nla-` flags. Call it at the top of a pretrain or server script.

    Without `--nla-inject`, the script runs as it did. Calling this again does nothing.
    """
    speak_as_a_command()
    watch_other_nodes()
    prepare_machine()
    log_as_megatron_does()
    from nla_megatron.training.pretrain_plugin import install as install_training

    install_training()
    if megatron_version() in COMMAND_VERSIONS:
        from nla_megatron.serving.engine_plugin import install as install_serving

        install_serving()
