"""Train a verbalizer or a reconstructor with Megatron's pretrain(). Takes all of its flags."""

from nla_megatron.compat.devices import log_as_megatron_does, prepare_machine
from nla_megatron.compat.version import require_megatron


def main(argv: list[str]) -> None:
    prepare_machine()
    require_megatron("train")
    log_as_megatron_does()
    from nla_megatron.training.pretrain import parse, train

    train(parse(argv, "train", __doc__))
