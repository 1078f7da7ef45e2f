"""vLLM on random weights. It injects nothing: its prompts differ in the token that we replace."""

import os
import random
from collections.abc import Callable
from pathlib import Path

from weightless import MARKER_AT, PROMPT_TOKENS


def vllm(config: Path, top_p: float, new_tokens: int, **options: object) -> Callable[[int], int]:
    """Return what answers so many prompts with an empty prefix cache, and counts the new tokens."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")  # it stays on this machine
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(config),
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=PROMPT_TOKENS + new_tokens + 16,
        **options,
    )
    settings = SamplingParams(top_p=top_p, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    prompt = random.choices(range(10_000), k=PROMPT_TOKENS)

    def run(count: int) -> int:
        engine.reset_prefix_cache()
        before, after = prompt[:MARKER_AT], prompt[MARKER_AT + 1 :]
        prompts = [{"prompt_token_ids": [*before, own, *after]} for own in range(count)]
        answers = engine.generate(prompts, settings, use_tqdm=False)
        return sum(len(answer.outputs[0].token_ids) for answer in answers)

    return run
