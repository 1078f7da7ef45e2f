"""Tests that each of two tensor-parallel ranks runs. `test_injector.py` launches them."""

import pytest
import torch
import torch.distributed as dist

from nla_megatron import InjectionError, inject_at_marked_positions, karvonen_inject_in_residual
from nla_megatron.compat.devices import device
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.injection.plan import Plan
from nla_megatron.injection.sites import Marker, find_sites
from nla_megatron.models.architecture import Architecture
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.injector import Injector
from nla_megatron.runtime.layout import Layout

M, L, R = 1, 2, 3
# Sites end the first shard, start the second, and lie inside each.
TOKENS = [[4, 4, L, M, R, 4, M, 4], [4, 4, 4, L, M, R, 4, 4], [L, M, R, 4, 4, L, M, R]]
SHAPE = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 16}


def build(sequence_parallel=True, **flags):
    shape = SHAPE | {"max_position_embeddings": 8, "position_embedding_type": "rope"} | flags
    layout = Layout(
        tensor_model_parallel_size=2, sequence_parallel=sequence_parallel, dtype=torch.float32
    )
    return build_model(Blueprint(Architecture(shape), layout))


def problem():
    tokens = torch.tensor(TOKENS, device=device())
    vectors = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).to(device())
    plan = Plan.from_sites(find_sites(tokens, Marker(M, L, R)), vectors)
    return tokens, torch.arange(8, device=device()).expand(3, 8), plan


def output_of(module, run):
    """Return what `module` passed on during `run`, as `[B, S, d]`."""
    seen = []
    with module.register_forward_hook(lambda module, inputs, output: seen.append(output)):
        run()
    return (seen[0][0] if isinstance(seen[0], tuple) else seen[0]).transpose(0, 1)


@pytest.mark.parametrize("mode", ["replace", "add"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_each_ranks_hook_equals_the_public_injector_on_its_slice(mode, sequence_parallel):
    model, (tokens, positions, plan) = build(sequence_parallel), problem()
    injector = Injector(model, Sidecar(mode=mode, inject_layer=1))
    module = model.embedding if mode == "replace" else model.decoder.layers[1]
    plain = output_of(module, lambda: model(tokens, positions, None))
    with injector.applying(plan):
        ours = output_of(module, lambda: model(tokens, positions, None))

    shard = (4 * dist.get_rank(), 4 * dist.get_rank() + 4) if sequence_parallel else None
    inject = inject_at_marked_positions if mode == "replace" else karvonen_inject_in_residual
    assert not torch.equal(ours, plain)
    torch.testing.assert_close(ours, inject(tokens, plain, plan.vectors, M, L, R, shard))


def test_an_embedding_that_is_scattered_late_gets_every_vector():
    model, (tokens, positions, plan) = build(), problem()
    model.embedding = type(model.embedding)(
        model.config, 16, 8, "rope", scatter_to_sequence_parallel=False
    ).to(device())
    with Injector(model, Sidecar(mode="replace", inject_layer=0)).applying(plan):
        embedded = output_of(model.embedding, lambda: model(tokens, positions, None))
    assert torch.equal(embedded[plan.slots >= 0], plan.vectors)


def test_a_learned_position_is_added_to_the_vector():
    model = build(sequence_parallel=False, position_embedding_type="learned_absolute")
    tokens, positions, plan = problem()
    with Injector(model, Sidecar(mode="replace", inject_layer=0)).applying(plan):
        embedded = output_of(model.embedding, lambda: model(tokens, positions, None))
    expected = plan.vectors[0] + model.embedding.position_embeddings.weight[3]
    torch.testing.assert_close(embedded[0, 3], expected)


def test_add_mode_matches_the_norm_of_the_whole_stream_and_not_of_the_mlps_output():
    model, (tokens, positions, plan) = build(sequence_parallel=False), problem()

    def row(*values):
        return torch.tensor([*values, *[0.0] * 30], device=device())

    def always(module, *values):
        def hook(module, inputs, output):
            fixed = row(*values).expand(8, 3, 32).contiguous()
            return (fixed, None) if isinstance(output, tuple) else fixed

        module.register_forward_hook(hook)

    block = model.decoder.layers[0]
    always(model.embedding, 3, 3)
    always(block.self_attention, 0, 0)
    always(block.mlp, 0, 1)
    with Injector(model, Sidecar(mode="add", inject_layer=0)).applying(
        Plan(plan.slots, row(2, 0).expand(4, 32))
    ):
        output = output_of(block, lambda: model(tokens, positions, None))
    torch.testing.assert_close(output[0, 3], row(8, 4))


def test_a_step_that_bypasses_the_hook_is_an_error():
    model, (_, positions, plan) = build(sequence_parallel=False), problem()
    with (
        pytest.raises(InjectionError, match="ran 0 times"),
        Injector(model, Sidecar(mode="replace", inject_layer=0)).applying(plan),
    ):
        model(None, positions, None, decoder_input=torch.ones(8, 3, 32, device=device()))


@pytest.mark.parametrize("cut", [(slice(None), slice(6)), slice(2)])
def test_tokens_of_another_shape_than_the_plan_are_an_error(cut):
    model, (tokens, positions, plan) = build(), problem()
    with (
        pytest.raises(InjectionError, match="the plan"),
        Injector(model, Sidecar(mode="replace", inject_layer=0)).applying(plan),
    ):
        model(tokens[cut], positions[cut], None)


def test_a_plain_forward_pass_after_a_backward_pass_is_not_injected():
    model, (tokens, positions, plan) = build(), problem()
    injector = Injector(model, Sidecar(mode="add", inject_layer=0))
    before = model(tokens, positions, None)
    with injector.applying(plan):
        logits = model(tokens, positions, None)
    logits.sum().backward()
    assert torch.equal(model(tokens, positions, None), before)


def test_a_script_that_shifts_its_tokens_is_stopped():
    from nla_megatron.training.script_step import with_injection

    model, (tokens, positions, plan) = build(), problem()
    Injector(model, Sidecar(mode="replace", inject_layer=0))
    batch = {"tokens": tokens.cpu(), "nla_slots": plan.slots.cpu().clamp(max=0)}
    batch["nla_vectors"] = torch.ones(3, 1, 32)

    def shifting_step(iterator, model):
        return model(next(iterator)["tokens"].roll(1, 1).to(device()), positions, None)

    with pytest.raises(InjectionError, match="other tokens than its batch held"):
        with_injection(shifting_step)(iter([batch]), model)
