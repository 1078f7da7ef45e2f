"""Plot the gradient norm of 100 bf16 steps with sequence parallelism on and off.

Run it on two ranks under torchrun, and give it the path of the picture.

A third run is data-parallel. It differs from the second only in the order of its sums, so its
distance from it is the noise to judge by.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.console import is_first_rank, silenced
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.ranks import forget_layouts

WIDTH, STEPS, BATCH = 256, 100, 32
FLAGS = f"""--bf16 --num-layers 2 --hidden-size {WIDTH} --num-attention-heads 4 --swiglu
--normalization RMSNorm --disable-bias-linear --position-embedding-type rope
--max-position-embeddings 64 --tokenizer-type NullTokenizer --vocab-size 256 --hidden-dropout 0
--attention-dropout 0 --global-batch-size {BATCH} --train-iters {STEPS} --lr 1e-3 --num-workers 0"""
TENSOR_PARALLEL = f"--micro-batch-size {BATCH} --tensor-model-parallel-size 2"
LAYOUTS = {
    "TP2, SP on": f"{TENSOR_PARALLEL} --sequence-parallel",
    "TP2, SP off": TENSOR_PARALLEL,
    "DP2": f"--micro-batch-size {BATCH // 2}",
}


def make_samples() -> list[Sample]:
    """The response names the largest of the vector's first 8 entries, so it can be learned."""
    random, samples = np.random.default_rng(0), []
    for length in random.integers(8, 32, size=STEPS * BATCH).tolist():
        vector = random.standard_normal((1, WIDTH), dtype=np.float32)
        vector[0, :8] *= 8
        prompt, site = random.integers(16, 24, size=length).tolist(), int(random.integers(length))
        samples.append(Sample([*prompt, int(vector[0, :8].argmax()), 8], length, [site], vector))
    return samples


def gradient_norms(samples: list[Sample], layout: str) -> np.ndarray:
    from megatron.core.utils import unwrap_model
    from megatron.training.callbacks import Callback, CallbackContext

    from nla_megatron.training.job import Job
    from nla_megatron.training.pretrain import parse, run_pretrain
    from nla_megatron.training.sample_stream import Rows
    from nla_megatron.verify.toy_problem import fill_weights

    norms = []

    class Record(Callback):
        def on_data_init_start(self, context: CallbackContext) -> None:
            fill_weights(unwrap_model(context.model), torch.bfloat16)
            context.optimizer.reload_model_params()

        def on_train_step_end(self, context: CallbackContext) -> None:
            norms.append(float(context.grad_norm))

    sidecar = Sidecar(mode="replace", injection_scale=4.0)
    job = Job(sidecar, Rows(samples, range(len(samples)), 1), None, 64)
    with silenced():
        run_pretrain(parse(f"{FLAGS} {layout}".split(), "train", None), job, [Record()])
    forget_layouts()
    return np.array(norms)


def plot(curves: dict[str, np.ndarray], path: str) -> None:
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(7, 4.5), layout="constrained")
    steps, base = np.arange(1, STEPS + 1), curves["TP2, SP off"]
    for (name, norms), style in zip(curves.items(), ["C0-", "C1--", "C2:"], strict=True):
        top.semilogy(steps, norms, style, label=name)
        if norms is not base:
            difference = abs(norms / base - 1)
            bottom.plot(steps, 100 * difference, style)
            print(
                f"{name} against SP off: mean {difference.mean():.2%}, max {difference.max():.2%}"
            )
    top.set(ylabel="gradient norm")
    top.legend()
    bottom.set(xlabel="step", ylabel="% from SP off")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    prepare_machine()
    data = make_samples()
    results = {name: gradient_norms(data, layout) for name, layout in LAYOUTS.items()}
    if is_first_rank():
        plot(results, sys.argv[1])
    torch.distributed.destroy_process_group()
