"""A user's pretrain script. It knows nothing of injection, and feeds its model Megatron's way."""

from functools import partial

import torch
from megatron.core import parallel_state as mpu
from megatron.core.enums import ModelType
from megatron.core.utils import get_batch_on_this_cp_rank, get_batch_on_this_tp_rank, unwrap_model
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import gpt_config_from_args, pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss


class Counting(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        positions = torch.arange(get_args().seq_length)
        return {
            "tokens": (index + positions) % 50,
            "labels": (index + positions + 1) % 50,
            "loss_mask": torch.ones(len(positions)),
            "position_ids": positions,
        }


def forward_step(data_iterator, model):
    args, chunk, tp_rank = get_args(), unwrap_model(model), mpu.get_tensor_model_parallel_rank()
    batch = dict.fromkeys(["tokens", "labels", "loss_mask", "position_ids"])
    if chunk.pre_process or chunk.post_process:
        if tp_rank == 0:
            batch = {key: value.cuda() for key, value in next(data_iterator).items()}
        batch = get_batch_on_this_tp_rank(
            batch,
            has_cu_seqlens=False,
            dynamic_cp=False,
            create_attention_mask_in_dataloader=False,
            broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
            broadcast_group=mpu.get_tensor_model_parallel_group(),
            cp_size=args.context_parallel_size,
            tp_rank=tp_rank,
            micro_batch_size=args.micro_batch_size,
            seq_length=args.seq_length,
            mtp_on_this_rank=False,
            pipeline_model_parallel_size=args.pipeline_model_parallel_size,
            is_pipeline_first_stage=chunk.pre_process,
            is_pipeline_last_stage=chunk.post_process,
        )
        batch = get_batch_on_this_cp_rank(batch, False, mpu.get_context_parallel_group())
    losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return losses, partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(args, gpt_config_from_args(args))
    set_run_config(config)
    pretrain(
        config, lambda sizes: (Counting(), None, None), ModelType.encoder_or_decoder, forward_step
    )
