"""What loading, extraction and the engine make of checkpoints that only Megatron's flags describe.

Usage: checkpoint_checks.py REPORT DATA CHECKPOINT... [Layout's flags]
"""

import json
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.data.activations import open_activations
from nla_megatron.flags import add_layout_arguments, layout_from
from nla_megatron.generation.engine_options import EngineOptions
from nla_megatron.generation.generator import load_generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.plan import Plan, rescale
from nla_megatron.models.forward import queue_states_at, run_forward
from nla_megatron.models.injector import injecting
from nla_megatron.prompts.samples import Samples
from nla_megatron.runtime.layout import Layout
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model

BLOCK = 2
GREEDY = Decoding(temperature=0, max_new_tokens=8)


def examine(source, data, layout):
    """Under `layout`, generate and extract. Then do the same with plain passes on one rank."""

    sidecar = source.sidecar
    samples = Samples(open_activations(data), source.tokenizer, sidecar)
    samples = [samples[row] for row in range(len(samples))]
    asked = samples[:4]
    prompts = [sample.tokens[: sample.prompt_length] for sample in asked]
    generator = load_generator(source, layout, sidecar, EngineOptions(max_requests=8))
    requests = [Request(ids, sample.vectors) for ids, sample in zip(prompts, asked, strict=True)]
    answers = [completion.answer_ids for completion in generator.generate(requests, GREEDY)]
    first_blocks = load_model(source, layout, up_to=BLOCK)
    twice = [range(len(prompts[0]))] * 2  # packed, the second must not see the first
    states = queue_states_at(first_blocks, prompts[:1] * 2, twice, [BLOCK])()
    extracted = states[len(prompts[0]) :, 0]

    model = load_model(source, Layout(dtype=torch.float32), sidecar)

    @torch.no_grad()
    def logits(sample, response):
        tokens = torch.tensor([sample.tokens[: sample.prompt_length] + response], device=device())
        positions = torch.arange(tokens.shape[1], device=device())[None]
        sites = torch.isin(positions, torch.tensor(sample.sites, device=device()))
        vectors = rescale(torch.tensor(sample.vectors), sidecar.injection_scale)
        with injecting(model, Plan.from_sites(sites, vectors)):
            return model(tokens, positions, None)[0, sample.prompt_length - 1 : -1].cpu()

    responses = [sample.tokens[sample.prompt_length :] for sample in samples]
    every_logit = torch.cat(list(map(logits, samples, responses)))
    seen = []
    with model.decoder.layers[BLOCK].register_forward_hook(lambda _, __, out: seen.append(out[0])):
        run_forward(model, torch.tensor(prompts[:1]))
    hooked = seen[0].detach().cpu().view_as(extracted)
    return {
        "extraction error": float(np.abs(extracted.numpy() - hooked.numpy()).max() / hooked.norm()),
        "loss": F.cross_entropy(every_logit, torch.cat(list(map(torch.tensor, responses)))).item(),
        "engine": answers,
        "plain": [
            answer_logits[:, : len(source.tokenizer)].argmax(-1).tolist()
            for answer_logits in map(logits, asked, answers)
        ],
    }


if __name__ == "__main__":
    parser = ArgumentParser()
    parser.add_argument("report", type=Path)
    parser.add_argument("data")
    parser.add_argument("checkpoints", type=Path, nargs="+")
    add_layout_arguments(parser)
    args = parser.parse_args()
    prepare_machine()
    layout = layout_from(args)
    found = {path.name: examine(open_model(path), args.data, layout) for path in args.checkpoints}
    if dist.get_rank() == 0:
        args.report.write_text(json.dumps(found))
