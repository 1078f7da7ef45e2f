"""Cached encoder-decoder decoding against Megatron's stock T5 path and Hugging Face's `generate`.

One GPU, bf16, Flan-T5-large's shape with random weights, greedy, and no row ends early.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from nla_megatron.compat.devices import device, has_transformer_engine
from nla_megatron.generation.encoder_decoder.decoder_cache import Cache
from nla_megatron.generation.generator import load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.models.megatron_args import megatron_args
from nla_megatron.runtime.layout import Layout
from nla_megatron.sampling import sample
from nla_megatron.weights.model_source import ModelSource, open_model

EARLY_TOKEN = 16


def seconds(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def random_model(layers: int) -> Any:
    config = transformers.T5Config(
        d_model=1024,
        d_ff=2816,
        num_heads=16,
        num_layers=layers,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    with device():
        model = transformers.T5ForConditionalGeneration(config)
    return model.to(Layout().params_dtype).eval()


def token_seconds(model: Any, sources: Tensor, count: int) -> list[float]:
    """Return the time of each step, each waited for, so that launching it counts too."""
    from nla_megatron.generation.encoder_decoder.cached_decoding import prepare
    from nla_megatron.generation.encoder_decoder.stepper import Stepper

    cache = Cache.empty(model, prepare(model, sources, sources < 0))
    first = torch.zeros_like(sources[:, 0])
    step = Stepper(cache, first, lambda logits, positions: sample(logits, temperature=0))
    return [seconds(step) for _ in range(count)]


def logit_error(model: Any, reference: Any, sources: Tensor) -> float:
    """Return the relative distance between our cached logits and Hugging Face's."""
    from nla_megatron.generation.encoder_decoder.cached_decoding import decode, prepare

    cache, tokens = Cache.empty(model, prepare(model, sources, sources < 0)), sources[:, :4]
    ours = torch.cat([decode(cache, token) for token in tokens.split(1, dim=1)], dim=1).float()
    with torch.no_grad():
        theirs = reference(sources, decoder_input_ids=tokens.contiguous()).logits.float()
    return ((ours - theirs).norm() / theirs.norm()).item()


def stock_step(source: ModelSource, sources: Tensor, count: int, *, local: bool) -> Callable:
    """Return a function that makes token n as Megatron does, less its controller's bookkeeping."""
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.inference.model_inference_wrappers.t5 import t5_inference_wrapper
    from megatron.core.models.T5 import t5_spec
    from megatron.core.process_groups_config import ProcessGroupCollection

    from nla_megatron.models.t5_model import build_t5

    batch, length = sources.shape
    # Its local attention has no relative positions, so there it gets the cheaper, learned ones.
    flags = {"position_embedding_type": "learned_absolute"} if local else {}
    kind = "local" if local else "transformer_engine"
    flags |= {"transformer_impl": kind, "max_position_embeddings": max(length, count + 1, 512)}
    args = megatron_args(source.architecture, Layout(), **flags)
    specs = {
        stack: getattr(t5_spec, f"get_t5_{stack}_with_{kind}_block_spec")(args.num_layers)
        for stack in ("encoder", "decoder")
    }
    model = build_t5(args, ProcessGroupCollection.use_mpu_process_groups(), **specs)
    model = model.to(device(), args.params_dtype).eval()
    context = StaticInferenceContext(batch, count + 1)
    wrapper = t5_inference_wrapper.T5InferenceWrapper(model, context, use_local=local)
    tokens = sources.new_ones(batch, count + 1)
    inputs = {"encoder_tokens": sources, "encoder_mask": sources < 0}
    inputs |= {"decoder_tokens": tokens, "decoder_mask": tokens < 0}

    def step(n: int) -> None:
        logits = wrapper.run_one_forward_step(wrapper.get_batch_for_context_window(inputs, 0, n))
        tokens[:, n] = logits[:, -1].argmax(-1)

    return step


def stock_local_seconds(source: ModelSource, sources: Tensor, count: int) -> float:
    step = stock_step(source, sources, count, local=True)
    step(count)
    return seconds(lambda: [step(n) for n in range(1, count + 1)])


def stock_te_seconds(source: ModelSource, sources: Tensor, count: int) -> float:
    """Estimate from four warm lengths: cuDNN compiles for each, which is not held against it."""
    step = stock_step(source, sources, count, local=False)
    lengths = [count * eighths // 8 for eighths in (1, 3, 5, 7)]
    return count * statistics.mean(min(seconds(partial(step, n)) for _ in "123") for n in lengths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"layers": 24, "batch": 32, "source": 512, "new": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    reference = random_model(args.layers)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(folder)
        source = open_model(folder)
        generator = load_generator(source, Layout(), None)
    sources = torch.randint(2, 32000, (args.batch, args.source), device=device())
    card = torch.cuda.get_device_properties(0).name
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {args}")
    print(f"logits against Hugging Face's: {logit_error(generator.model, reference, sources):.1e}")

    def report(name: str, taken: float) -> float:
        print(f"{name:44} {taken:7.2f} s {args.batch * args.new / taken:8.0f} tokens/s", flush=True)
        return taken

    # Each call runs the encoder and captures its own graphs. The first also compiles the sampler.
    decoding = Decoding(temperature=0, max_new_tokens=args.new)
    run = partial(generator.generate, list(map(Request, sources.tolist())), decoding)
    assert {len(answer.ids) for answer in run()} == {args.new}
    ours = report("nla-megatron", statistics.median(seconds(run) for _ in range(3)))
    steps = token_seconds(generator.model, sources, args.new)
    early, late = (statistics.median(steps[n - 5 : n]) for n in (EARLY_TOKEN, args.new))
    print(f"token {EARLY_TOKEN}: {early * 1e3:.2f} ms, token {args.new}: {late * 1e3:.2f} ms")

    run = partial(reference.generate, sources, attention_mask=sources >= 0, do_sample=False)
    run(max_new_tokens=8)
    cached = report("Hugging Face, cached", seconds(partial(run, max_new_tokens=args.new)))
    stock = math.inf
    if has_transformer_engine():
        estimate = stock_te_seconds(source, sources, args.new)
        stock = report("Megatron, Transformer Engine (estimated)", estimate)
    stock = min(
        stock, report("Megatron, local spec", stock_local_seconds(source, sources, args.new))
    )

    print(f"{stock / ours:.1f}x Megatron's faster spec, {cached / ours:.1f}x Hugging Face")
    print(f"the last token takes {late / early:.2f}x an early one's time")


if __name__ == "__main__":
    main()
