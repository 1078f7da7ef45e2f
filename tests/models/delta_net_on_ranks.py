"""Run by test_delta_net.py: a training step on flash-linear-attention, beside the torch path."""

from unittest import mock

import numpy as np
import pytest
import torch

from nla_megatron.compat.devices import prepare_machine
from nla_megatron.kernels import delta_chunks
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.on_ranks import shared_folder
from tests.tiny import tiny_sidecar, tiny_vectors

prepare_machine()

from nla_megatron.training.learner import Learner, Optimization  # noqa: E402
from nla_megatron.training.objectives import next_token  # noqa: E402


def gradient(dtype, site=70):
    """Of rows that share their first tokens, and end in different chunks."""
    random = np.random.default_rng(0)
    prompt = random.integers(2, 259, 75).tolist()
    samples = [
        Sample(prompt + random.integers(2, 259, size).tolist(), 75, [site], vector[None])
        for size, vector in zip((3, 60, 1), tiny_vectors(3), strict=True)
    ]
    source = open_model(shared_folder())
    model = load_model(source, Layout(dtype=dtype), tiny_sidecar(mode="replace"))
    options = Optimization(lr=0.0, train_iters=1, micro_batch_size=3, clip_grad=0)
    Learner(model, options).step(samples, next_token)
    return torch.cat([parameter.main_grad.flatten().float() for parameter in model.parameters()])


@pytest.mark.gpu
def test_its_gradients_are_as_near_to_float32s_as_torchs_in_bf16():
    wanted = gradient(torch.float32)

    def error(found):
        return ((found - wanted).norm() / wanted.norm()).item()

    with mock.patch.object(delta_chunks, "is_installed", return_value=False):
        limit = 2 * error(gradient(torch.bfloat16))
    with mock.patch.object(delta_chunks, "mix_in_chunks", wraps=delta_chunks.mix_in_chunks) as used:
        found, moved = (error(gradient(torch.bfloat16, site)) for site in (70, 71))
    print(found, limit, moved)
    assert used.called
    assert found < limit < moved
