"""A user's own server script for Megatron 0.21. It knows nothing of injection."""

import asyncio

from megatron.core import dist_checkpointing
from megatron.core.inference.config import InferenceConfig
from megatron.core.inference.engine_factory import build_dynamic_inference_engine
from megatron.core.inference.text_generation_server.dynamic_text_gen_server import (
    start_text_gen_server,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer
from megatron.training.argument_utils import inference_cfg_container_from_args
from megatron.training.arguments import core_transformer_config_from_args, parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.initialize import initialize_megatron


def add_port(parser):
    parser.add_argument("--port", type=int)
    return parser


def load_model(args):
    model = GPTModel(
        core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(normalization=args.normalization),
        args.vocab_size,
        args.max_position_embeddings,
        position_embedding_type="rope",
    )
    wanted = {"model": model.sharded_state_dict()}
    state = dist_checkpointing.load(wanted, f"{args.load}/release", strict="log_unexpected")
    model.load_state_dict(state["model"], strict=False)
    return model.cuda().eval()


async def serve(engine, port):
    coordinator = await engine.start_listening_to_data_parallel_coordinator()
    parsers = ["deepseek-r1-reasoning", "qwen3-coder-tool"]
    start_text_gen_server(
        coordinator, engine.controller.tokenizer, 0, port, parsers, num_replicas=1
    )
    await engine.engine_loop_task


if __name__ == "__main__":
    args = parse_and_validate_args(extra_args_provider=add_port)
    set_run_config(inference_cfg_container_from_args(args))
    initialize_megatron(skip_dependency_compilation=True)
    config = InferenceConfig(
        buffer_size_gb=0.01,
        max_requests=8,
        enable_prefix_caching=True,
        materialize_only_last_token_logits=False,
    )
    engine = build_dynamic_inference_engine(
        model=load_model(args), tokenizer=build_tokenizer(args), inference_config=config
    )
    asyncio.run(serve(engine, args.port))
