"""Whole RL steps with LoRA on one GPU, at Qwen2.5-7B's shape, beside a Hugging Face and PEFT loop.

Random weights never end an answer, so each has the full length, and both sides take it for well
formed. Flags that are not listed here go to `rl`.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from weightless import (
    LAYER,
    MARKER_AT,
    PROMPT_TOKENS,
    QWEN_7B,
    SCALE,
    TINY,
    accept_every_rollout,
    drawing_weights,
    randomize,
    save_adapters,
    save_models_without_weights,
)

from nla_megatron.cli import rl
from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.console import without_progress
from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.runtime.memory import release_memory

GROUP, SUFFIX_TOKENS, KL_COEF = 8, 12, 0.01

type Seconds = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--vectors", type=int, default=64, help="in a step")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--micro-batch-size", type=int, default=32)
    parser.add_argument("--their-micro-batch-size", type=int, default=12)
    parser.add_argument("--steps", type=int, default=2, help="after one that warms up")
    parser.add_argument("--one-base", action="store_true", help="both halves are its adapters")
    parser.add_argument("--tiny", action="store_true", help="a small shape, to try this script")
    args, flags = parser.parse_known_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this benchmark needs a GPU")
    prepare_machine()
    shape, rollouts = QWEN_7B | (TINY if args.tiny else {}), args.vectors * GROUP

    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{machine}, torch {torch.__version__}, PEFT {peft.__version__}, {rollouts} rollouts")
    rates = []
    for name, steps in (("ours", our_steps), ("Hugging Face", their_steps)):
        _, *timed = steps(shape, args, flags)
        rates.append(rollouts / statistics.median(sum(step.values()) for step in timed))
        parts = (f"{part} {statistics.median(s[part] for s in timed):.2f} s" for part in timed[0])
        print(
            f"{name:14}{rates[-1]:6.1f} rollouts/s{peak_memory()}: {', '.join(parts)}", flush=True
        )
        release_memory()
    print(f"ours is {rates[0] / rates[1]:.2f}x")


def peak_memory() -> str:
    if not torch.cuda.is_available():
        return ""
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return f", peak {peak:.1f} GiB"


def our_steps(
    shape: dict[str, Any], args: argparse.Namespace, flags: list[str]
) -> Iterator[Seconds]:
    from nla_megatron.rl.checkpoints import Position
    from nla_megatron.rl.job import open_rl_job
    from nla_megatron.rl.loop import take_step
    from nla_megatron.rl.policy import Policy
    from nla_megatron.rl.progress import Stopwatch
    from nla_megatron.rl.reward_model import RewardModel
    from nla_megatron.rl.rewards import Rewards

    accept_every_rollout()
    with tempfile.TemporaryDirectory() as folder, drawing_weights(), without_progress():
        save_models_without_weights(Path(folder), shape)
        vectors = np.random.randn(4 * args.vectors, shape["hidden_size"]).astype(np.float32)
        write_activations(f"{folder}/rl.parquet", [{"activation_vector": vectors}], Sidecar())
        av, ar, lora = Path(folder, "av"), Path(folder, "ar"), f"--nla-lora-rank {args.rank}"
        if args.one_base:
            (av, ar), lora = save_adapters(Path(folder), args.rank), "--nla-continue-adapters"
        words = f"""--nla-verbalizer {av} --nla-reconstructor {ar} --save {folder}/run
        --nla-data {folder}/rl.parquet {lora} --nla-group-size {GROUP}
        --global-batch-size {args.vectors} --nla-max-new-tokens {args.new_tokens}
        --micro-batch-size {args.micro_batch_size}""".split()
        rl.add_arguments(parser := argparse.ArgumentParser())
        job = open_rl_job(rl.settings_from(parser.parse_args(words + flags)))
        policy, critic, pay = Policy(job), RewardModel(job), Rewards(job.settings)
        policy.start_engine()
        at = Position(step=1)  # the adapters were drawn too, so the KL does not start at 0
        for _ in range(1 + args.steps):
            figures = take_step(job, policy, critic, pay, at, seconds := Stopwatch())
            assert figures["length"] > 0.97 * args.new_tokens and not figures["malformed"]
            at = at.after(args.vectors, args.vectors * GROUP)
            yield seconds


def their_steps(shape: dict[str, Any], args: argparse.Namespace, _: list[str]) -> Iterator[Seconds]:
    """The same step. Explanations stay ids, which spares this side the tokenizer."""
    from nla_megatron.rl.progress import Stopwatch

    width, size, here = shape["hidden_size"], args.their_micro_batch_size, device()
    policy = adapted(transformers.AutoModelForCausalLM, shape, args.rank)
    critic = adapted(transformers.AutoModel, shape | {"num_hidden_layers": LAYER + 1}, args.rank)
    head = torch.nn.Linear(width, width, bias=False, device=here)
    prompt = torch.randint(shape["vocab_size"], [1, PROMPT_TOKENS], device=here)
    halves = [[p for p in policy.parameters() if p.requires_grad], [*head.parameters()]]
    halves[1] += [p for p in critic.parameters() if p.requires_grad]
    optimizers = [torch.optim.AdamW(half, 1e-4, fused=True) for half in halves]

    def embedded(vectors: Tensor, answers: Tensor) -> Tensor:
        ids = torch.cat([prompt.expand(len(vectors), -1), answers], dim=1)
        embeddings = policy.get_input_embeddings()(ids)
        embeddings[:, MARKER_AT] = SCALE * F.normalize(vectors)
        return embeddings

    def log_probs(vectors: Tensor, answers: Tensor) -> Tensor:
        inputs = embedded(vectors, answers[:, :-1])
        logits = policy(
            inputs_embeds=inputs, logits_to_keep=answers.shape[1], use_cache=False
        ).logits
        return -F.cross_entropy(
            logits.float().flatten(0, 1), answers.flatten(), reduction="none"
        ).view_as(answers)

    def errors(vectors: Tensor, answers: Tensor) -> Tensor:
        ids = F.pad(answers, (0, SUFFIX_TOKENS))
        states = critic(input_ids=ids, use_cache=False).last_hidden_state[:, -1]
        return 2 * (1 - F.cosine_similarity(head(states.float()), vectors))

    def learn(half: int, loss: Callable[..., Tensor], *columns: Tensor) -> None:
        for batch in zip(*(column.split(size) for column in columns), strict=True):
            (loss(*batch).sum() / len(columns[0])).backward()
        torch.nn.utils.clip_grad_norm_(halves[half], 1.0)
        optimizers[half].step()
        optimizers[half].zero_grad()

    def policy_loss(vectors: Tensor, answers: Tensor, gains: Tensor, reference: Tensor) -> Tensor:
        own = log_probs(vectors, answers)
        return (KL_COEF * (own - reference).square() / 2 - gains[:, None] * own).mean(1)

    for _step in range(1 + args.steps):
        timed = Stopwatch()
        vectors = torch.randn(args.vectors, width, device=here).repeat_interleave(GROUP, 0)
        with torch.autocast(here.type, torch.bfloat16, enabled=here.type == "cuda"):
            with timed("rollouts"), torch.no_grad():
                inputs = embedded(vectors, prompt.new_empty(len(vectors), 0))
                answers = policy.generate(
                    inputs_embeds=inputs,
                    attention_mask=prompt.new_ones(inputs.shape[:2]),
                    do_sample=True,
                    top_k=0,
                    max_new_tokens=args.new_tokens,
                )
            batches = list(zip(vectors.split(4 * size), answers.split(4 * size), strict=True))
            with timed("rewards"), torch.no_grad():
                groups = -torch.cat([errors(*batch) for batch in batches]).view(-1, GROUP)
                gains = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)
            with timed("reference"), torch.no_grad(), policy.disable_adapter():
                reference = torch.cat([log_probs(*batch) for batch in batches])
        # Anew, since autocast has cached weights that were cast without gradients.
        with torch.autocast(here.type, torch.bfloat16, enabled=here.type == "cuda"):
            with timed("verbalizer"):
                learn(0, policy_loss, vectors, answers, gains.flatten(), reference)
            with timed("reconstructor"):
                learn(1, errors, vectors, answers)
        yield timed


def adapted(kind: Any, shape: dict[str, Any], rank: int) -> Any:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    with device():
        model = randomize(kind.from_config(transformers.Qwen2Config(**shape), dtype=dtype))
    options = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, options)


if __name__ == "__main__":
    main()
