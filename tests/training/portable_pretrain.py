"""A user's pretrain script for Megatron-LM 0.19 or 0.20, with no tensor parallelism."""

from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.core.package_info import __version__
from megatron.training import global_vars, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args


def loss_of(mask, losses):
    total, count = (losses * mask).sum(), mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}


def forward_step(data_iterator, model):
    batch = {key: value.cuda() for key, value in next(data_iterator).items()}
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, partial(loss_of, batch["loss_mask"])


if __name__ == "__main__":
    print(f"running on Megatron {__version__}")
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    if __version__.startswith("0.20"):  # 0.19 does this as it parses
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
    pretrain(config, None, ModelType.encoder_or_decoder, forward_step)
