"""Train a verbalizer or a reconstructor with Megatron's pretrain(). Takes all of its flags."""

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.compat.version import require_megatron
from nla_megatron.runtime.failure import watch_other_ranks


def main(argv: list[str]) -> None:
    prepare_machine()
    require_megatron("train")
    from nla_megatron.training.pretrain import parse
    from nla_megatron.training.run import train

    args = parse(argv, "train", __doc__)
    if args.save:  # a rank then answers SIGTERM by finishing its step, which needs the others
        watch_other_ranks()
    train(args)
