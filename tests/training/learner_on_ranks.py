"""Run by test_learner.py: one model that generates and learns in turn, under each layout."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.data.precedence import Overrides
from nla_megatron.errors import InjectionError, InputError
from nla_megatron.generation.engine_options import BLOCK_SIZE, EngineOptions
from nla_megatron.generation.engine_tokenizer import EngineTokenizer
from nla_megatron.generation.generator import Generator
from nla_megatron.generation.requests import Decoding, Request
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.models.forward import log_probs
from nla_megatron.prompts.markers import settle_marker
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.layout import Layout
from nla_megatron.training.optimization import Optimization
from nla_megatron.weights.conversion import write_hugging_face
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.gradients import worst_error
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import block_output, load_reference
from tests.tiny import WIDTH, tiny_vectors
from tests.verbalizers import PREAMBLE, PROMPT, Reference, chat, engine_config

prepare_machine()

from nla_megatron.training.learner import Learner  # noqa: E402
from nla_megatron.training.objectives import Reconstruction, next_token  # noqa: E402
from nla_megatron.weights.pieces import pieces  # noqa: E402

FOLDER, V = shared_folder(), tiny_vectors(8)
ALONE = Layout(dtype=torch.float32)
TP = replace(ALONE, tensor_model_parallel_size=2, sequence_parallel=True)
PP = replace(ALONE, pipeline_model_parallel_size=2)
LAYOUTS = {
    1: {"alone": ALONE},
    2: {"TP2+SP": TP, "PP2": PP, "DP2": ALONE},
    4: {"TP2+SP x PP2": replace(TP, pipeline_model_parallel_size=2)},
}[RANKS]
GREEDY = Decoding(temperature=0, max_new_tokens=8, log_probs=True)
SETTINGS = Optimization(lr=0.02, train_iters=4, micro_batch_size=3, clip_grad=0)
PLACES = len(V) if torch.cuda.is_available() and RANKS > 1 else 4
"""In the generator's batch. On a shared GPU, a second wave of answers is slow."""

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_mode = pytest.mark.parametrize("mode", ["replace", "add"])


class Rig:
    def __init__(self, mode, layout):
        self.folder, self.reference = FOLDER / mode, Reference(FOLDER / mode)
        self.source = source = open_model(self.folder)
        sidecar = settle_marker(Overrides(), source.sidecar, source.tokenizer, width=WIDTH)
        self.model = load_model(source, LAYOUTS[layout], sidecar)
        self.prompt = self.reference.ids(chat(PROMPT))
        self.requests = [Request(self.prompt, v[None]) for v in V]
        self.sites = prompt_sites(self.prompt, sidecar.marker)

    def generator(self, ends=(1,), *, in_engine=False):
        """Its steps are smaller than a micro-batch, so training outgrows the buffers it uses."""
        tokenizer = EngineTokenizer(self.source)
        tokenizer.generation_config = {"eos_token_id": list(ends)}
        config = engine_config() if in_engine or RANKS > 1 else {}
        options = EngineOptions(max_length=128, max_requests=PLACES, max_tokens=128, config=config)
        return Generator(self.model, tokenizer, options)

    def samples(self, responses, shift=0):
        sites = [site + shift for site in self.sites]
        return [
            Sample(self.prompt + response, len(self.prompt), sites, v[None])
            for response, v in zip(responses, V, strict=True)
        ]

    def gradients(self):
        return pieces([self.model], lambda parameter: parameter.main_grad.clone())


def responses():
    random = np.random.default_rng(0)
    return [random.integers(2, 259, size).tolist() for size in (3, 9, 1, 5, 14, 2, 7, 4)]


def their_log_probs(rig, response, vector):
    with rig.reference.embedded(rig.prompt + response, [vector]) as embeddings:
        logits = rig.reference.model(inputs_embeds=embeddings).logits[0, len(rig.prompt) - 1 : -1]
    return -F.cross_entropy(logits, torch.tensor(response), reduction="none")


@each_layout
@each_mode
def test_generating_around_a_step_changes_neither_the_step_nor_what_follows(mode, layout):
    rig, twin = Rig(mode, layout), Rig(mode, layout)
    generator = rig.generator(in_engine=mode == "add")
    before = generator.generate(rig.requests, GREEDY)
    learner = Learner(rig.model, SETTINGS)
    figures = learner.step(rig.samples(responses()), next_token)
    gradients = rig.gradients()
    after = generator.generate(rig.requests, GREEDY)

    assert Learner(twin.model, SETTINGS).step(
        twin.samples(responses()), next_token
    ) == pytest.approx(figures)
    for ours, theirs in zip(gradients, twin.gradients(), strict=True):
        assert (ours.data - theirs.data).norm() <= 1e-6 * theirs.data.norm(), ours.name
    assert [c.ids for c in after] != [c.ids for c in before]
    if generator._decoder:
        assert bool(generator._decoder.cached._graphs) == torch.cuda.is_available()
    else:
        assert generator.engine._prefill_tokens_skipped >= len(PREAMBLE) // BLOCK_SIZE * BLOCK_SIZE
        assert generator.engine.context.using_cuda_graph_this_step() == torch.cuda.is_available()
    # test_learner.py gives these weights to a new process.
    (folder := FOLDER / "updated" / f"{mode} {layout}").mkdir(parents=True, exist_ok=True)
    write_hugging_face(rig.model, rig.source, folder)
    if dist.get_rank() == 0:
        (folder / "said").write_text(json.dumps([[c.ids, c.log_probs] for c in after]))


@each_layout
@each_mode
def test_a_steps_loss_and_gradients_are_hugging_faces_and_a_moved_sites_are_not(mode, layout):
    rig = Rig(mode, layout)
    learner = Learner(rig.model, replace(SETTINGS, lr=0.0))
    loss = -torch.cat(
        [their_log_probs(rig, *pair) for pair in zip(responses(), V, strict=True)]
    ).mean()
    loss.backward()
    norm = torch.stack([p.grad.norm() for p in rig.reference.model.parameters()]).norm()

    figures = learner.step(rig.samples(responses()), next_token)
    assert figures == pytest.approx({"lm loss": loss.item(), "grad_norm": norm.item()}, rel=1e-5)
    assert worst_error(rig.gradients(), rig.reference.model, rig.source) < 1e-4
    learner.step(rig.samples(responses(), shift=1), next_token)
    assert worst_error(rig.gradients(), rig.reference.model, rig.source) > 1e-2


@each_layout
def test_a_new_objective_can_weigh_each_sample_and_position(layout):
    rig, advantages = Rig("replace", layout), torch.linspace(-1, 1, len(V))

    def policy(outputs):
        weights = advantages.to(device())[outputs.samples] / (1 + outputs.positions)
        return {"policy": -weights * outputs.log_probs()}

    terms = [
        -advantage * their_log_probs(rig, r, v) / (len(rig.prompt) + torch.arange(len(r)))
        for advantage, r, v in zip(advantages, responses(), V, strict=True)
    ]
    (loss := torch.cat(terms).mean()).backward()
    figures = Learner(rig.model, SETTINGS).step(rig.samples(responses()), policy)
    assert figures["policy"] == pytest.approx(loss.item(), rel=1e-4)
    assert worst_error(rig.gradients(), rig.reference.model, rig.source) < 1e-4


@each_layout
@each_mode
def test_the_generators_log_probs_are_the_forward_passes_on_the_same_ids(mode, layout):
    rig = Rig(mode, layout)
    hot = Decoding(temperature=3.0, top_p=0.99, max_new_tokens=12, seed=2, log_probs=True)
    done = rig.generator(ends := range(1, 259, 16)).generate(rig.requests, hot)
    sampled = torch.cat([torch.tensor(completion.log_probs) for completion in done])

    def error(shift):
        samples = rig.samples([completion.ids for completion in done], shift)
        return (torch.cat(log_probs(rig.model, samples)) - sampled).abs().max()

    print(f"{mode}, {layout}: {error(0):.1e}")
    assert error(0) < 1e-4 < 0.1 < error(1)
    for completion in done:
        ended = completion.ids[-1] in ends
        assert completion.finish_reason == ("stop" if ended else "length")
        assert ended or len(completion.ids) == 12
    assert {completion.finish_reason for completion in done} == {"stop", "length"}


@each_layout
def test_the_distributed_optimizer_may_move_the_weights_under_a_generator(layout):
    said = []
    for sharded in (True, False):
        rig = Rig("replace", layout)
        generator = rig.generator()
        learner = Learner(rig.model, replace(SETTINGS, use_distributed_optimizer=sharded))
        for _ in range(2):
            learner.step(rig.samples(responses()), next_token)
            said.append([completion.ids for completion in generator.generate(rig.requests, GREEDY)])
    assert said[:2] == said[2:]
    assert said[0] != said[1]


@each_layout
def test_a_reconstructor_learns_from_hugging_faces_loss(layout):
    source, reference = open_model(FOLDER / "replace"), load_reference(FOLDER / "replace")
    samples = [Sample(ids, len(ids), [], v[None]) for ids, v in zip(responses(), V, strict=True)]
    states = torch.stack([block_output(reference, sample.tokens, 2)[-1] for sample in samples])
    mse = F.mse_loss(3 * F.normalize(states), 3 * F.normalize(torch.tensor(V))).item()
    learner = Learner(load_model(source, LAYOUTS[layout], up_to=2), SETTINGS)
    first, second = (learner.step(samples, Reconstruction(3.0, baseline=0.5)) for _ in range(2))
    assert (first["mse"], first["fve"]) == pytest.approx((mse, 1 - mse / 0.5), abs=1e-5)
    assert second["mse"] < first["mse"]


@each_layout
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(layout):
    rig, twin = Rig("replace", layout), Rig("replace", layout)
    samples, settings = rig.samples(responses()), replace(SETTINGS, clip_grad=1.0)

    def poisoned(outputs):
        return {"loss": outputs.log_probs() * torch.where(outputs.samples == 0, torch.nan, 1)}

    learner, untroubled = Learner(rig.model, settings), Learner(twin.model, settings)
    assert not math.isfinite(learner.step(samples, poisoned)["grad_norm"])
    for _ in range(2):
        wanted = untroubled.step(samples, next_token)
        assert learner.step(samples, next_token) == pytest.approx(wanted, rel=1e-4)


@each_layout
def test_whatever_runs_a_model_gives_it_back_unchanged(layout):
    from megatron.core.inference.utils import InferenceMode

    def state():
        modules = list(rig.model.modules())
        attributes = [(module.training, "forward" in vars(module)) for module in modules]
        stream = torch.cuda.current_stream() if torch.cuda.is_available() else None
        return modules, attributes, dict(vars(rig.model.config)), InferenceMode.is_active(), stream

    rig = Rig("add", layout)
    before = state()
    rig.generator().generate(rig.requests, GREEDY)
    assert state() == before
    Learner(rig.model, SETTINGS).step(rig.samples(responses()), next_token)
    assert state() == before


@one_rank_only
def test_without_forgetting_the_prefix_cache_would_outlive_a_step(monkeypatch):
    """The control: these prompts do show a stale cache."""
    rig = Rig("replace", "alone")
    generator = rig.generator(in_engine=True)
    generator.generate(rig.requests, GREEDY)
    Learner(rig.model, SETTINGS).step(rig.samples(responses()), next_token)
    with monkeypatch.context() as patch:
        patch.setattr(generator.engine, "forget", lambda: None)
        stale = generator.generate(rig.requests, GREEDY)
    assert [c.ids for c in generator.generate(rig.requests, GREEDY)] != [c.ids for c in stale]


@one_rank_only
def test_a_step_in_bf16_is_followed_by_the_generator():
    rig = Rig("replace", "alone")
    rig.model = load_model(rig.source, Layout(dtype=torch.bfloat16), rig.source.sidecar)
    generator, learner = rig.generator(), Learner(rig.model, SETTINGS)
    samples = rig.samples([[7, 7, 7]] * len(V))
    losses = [learner.step(samples, next_token)["lm loss"] for _ in range(8)]
    assert losses[-1] < losses[0] / 10
    assert {tuple(c.ids[:3]) for c in generator.generate(rig.requests, GREEDY)} == {(7, 7, 7)}


def test_vectors_for_a_model_that_takes_none_and_a_batch_that_does_not_split_are_refused():
    rig = Rig("replace", next(iter(LAYOUTS)))
    plain, samples = load_model(rig.source, ALONE), rig.samples(responses())
    with pytest.raises(InjectionError, match="built to take none"):
        log_probs(plain, samples)
    with pytest.raises(InjectionError, match="built to take none"):
        Learner(plain, SETTINGS).step(samples, next_token)
    with pytest.raises(InputError, match=f"{RANKS - 1} samples does not split over {RANKS}"):
        Learner(plain, SETTINGS).step(samples[: RANKS - 1], next_token)
