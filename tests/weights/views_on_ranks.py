"""Run by test_views.py: models that share a base, beside PEFT and beside models that do not."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_module_registration_hook

from nla_megatron import NLA, Extractor, Reconstructor, Verbalizer
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.explorer.workbench import Workbench
from nla_megatron.models.builder import Blueprint, build_model
from nla_megatron.models.forward import run_forward
from nla_megatron.runtime.memory import release_memory
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import fit_together, load_model, share_bases
from nla_megatron.weights.model_source import open_model
from tests.adapters import load_adapter, save_adapter, save_easy_reconstructor, with_adapter
from tests.on_ranks import one_rank_only
from tests.reference import load_reference
from tests.tiny import AR_TEMPLATE, WIDTH, save_tiny_model, tiny_vectors
from tests.verbalizers import save_verbalizer
from tests.weights.adapters_on_ranks import (
    ALONE,
    CASES,
    LAYOUTS,
    TOKENS,
    adapter_of,
    logits_error,
    made,
)

BEYOND_DENSE_LAYERS = {"qwen3_moe", "qwen3_moe, down", "qwen3_5_moe_text"}
BEYOND_DENSE_LAYERS |= {"gemma4_text", "small gemma4"}


def bytes_of(*models):
    """Count each piece of memory once, however many of the models' tensors lie in it."""
    storages = (p.untyped_storage() for model in models for p in model.parameters())
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "case", [c for c in CASES if c not in BEYOND_DENSE_LAYERS and "," not in c]
)
def test_a_view_gives_pefts_logits_and_leaves_its_base_as_it_was(case, layout):
    (adapter, base), layout = adapter_of(case), LAYOUTS[layout]
    adapted, plain = share_bases(open_model(adapter), open_model(base))
    first = load_model(adapted, layout)
    assert bytes_of(first, load_model(plain, layout)) == bytes_of(first)
    assert logits_error(adapted, load_adapter(adapter, base), layout) < 1e-4
    assert logits_error(plain, load_reference(base), layout) < 1e-4
    assert logits_error(plain, load_adapter(adapter, base), layout) > 1e-2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_on_an_adapter_is_a_view_of_the_model_under_both(layout):
    lower, base = adapter_of("qwen2")
    both = with_adapter(load_adapter(lower, base).merge_and_unload(), seed=1, r=3)
    both.peft_config["default"].base_model_name_or_path = str(lower)
    upper = made("upper", both.save_pretrained, save_embedding_layers=False)
    top, _ = share_bases(open_model(upper), open_model(base))
    assert top.shared and logits_error(top, both, LAYOUTS[layout]) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_megatron_checkpoint_is_shared_too(layout):
    adapter, base = adapter_of("qwen2")
    convert(open_model(base), checkpoint := base.with_name(f"checkpoint {layout}"), ALONE, None)
    adapted, plain = share_bases(open_model(adapter, checkpoint), open_model(checkpoint))
    first = load_model(plain, LAYOUTS[layout])
    assert bytes_of(first, load_model(adapted, LAYOUTS[layout])) == bytes_of(first)
    assert logits_error(adapted, load_adapter(adapter, base), LAYOUTS[layout]) < 1e-4


def save_reconstructor(folder, base):
    save_easy_reconstructor(folder, base)
    fields = {"d_model": WIDTH, "ar_template": AR_TEMPLATE, "base_model": str(base)}
    save_sidecar(Sidecar(**fields), folder)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["replace", "add"])
def test_the_three_roles_on_one_base_say_what_they_say_apart(mode, layout):
    base = made(f"subject {mode}", save_verbalizer, "qwen2", mode)
    names = (
        base,
        made(f"av {mode}", save_adapter, base),
        made(f"ar {mode}", save_reconstructor, base),
    )
    options, vectors = vars(LAYOUTS[layout]), tiny_vectors(4)

    def study(subject, av, ar):
        # The shortest first, so that the others have blocks of their own to load.
        with (
            Reconstructor(ar, **options) as reconstructor,
            Extractor(subject, layer=2, generates=True, **options) as extractor,
            Verbalizer(av, **options) as verbalizer,
        ):
            said = verbalizer.explain(vectors, temperature=0, max_new_tokens=6)
            steered = extractor.generate(
                "A text.", steering={2: 9 * vectors[0]}, temperature=0, max_new_tokens=6
            )
            read = extractor.extract("A text.").vectors
            return [*said, steered], torch.cat([read, reconstructor.reconstruct(said)])

    texts, numbers = study(*share_bases(*map(open_model, names)))
    wanted_texts, wanted_numbers = study(*names)
    assert texts == wanted_texts and len(set(texts[:4])) > 1
    assert (numbers - wanted_numbers).norm() < 1e-5 * wanted_numbers.norm()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_nla_of_two_adapters_holds_its_subjects_weights_once(layout):
    base = made("subject add", save_verbalizer, "qwen2", "add")
    av, ar = made("av add", save_adapter, base), made("ar add", save_reconstructor, base)
    with NLA(av, ar, base_model=base, generates=True, **vars(LAYOUTS[layout])) as nla:
        verbalizer = nla.verbalizer._loaded.model
        subject, reconstructor = nla.extractor._loaded.model, nla.reconstructor._loaded
        head = bytes_of(reconstructor.output_layer) if reconstructor.post_process else 0
        assert bytes_of(subject, verbalizer, reconstructor) == bytes_of(subject) + head


@one_rank_only
def test_the_explorer_holds_the_base_of_a_pair_of_adapters_once():
    base = made("subject add", save_verbalizer, "qwen2", "add")
    av, ar = made("av add", save_adapter, base), made("ar add", save_reconstructor, base)
    models = []
    with register_module_module_registration_hook(
        lambda parent, name, child: models.append(parent) if name == "decoder" else None
    ):
        Workbench(open_model(av), Overrides(), str(base), open_model(ar), ALONE).warm_up()
    reconstructor, subject, _ = models
    assert bytes_of(*models) == bytes_of(subject, reconstructor.output_layer)


@one_rank_only
@pytest.mark.parametrize(("room", "take_turns"), [(1.5, True), (2.5, False)])
def test_models_take_turns_only_if_their_weights_need_more_room(room, take_turns, monkeypatch):
    (adapter, base), other = adapter_of("qwen2"), made("another subject", save_tiny_model, "qwen2")
    size = bytes_of(load_reference(base))
    monkeypatch.setattr("nla_megatron.weights.loading._room_for_weights", lambda: room * size)
    sources = fit_together(ALONE, *map(open_model, (adapter, base, other)))
    assert [bool(source.shared and source.shared.turns) for source in sources] == [take_turns] * 3


@one_rank_only
def test_models_that_do_not_fit_together_take_turns_and_say_what_they_say_apart(monkeypatch):
    subject = made("another subject", save_tiny_model, "qwen2")
    base = made("subject add", save_verbalizer, "qwen2", "add")
    av, ar = made("av add", save_adapter, base), made("ar add", save_reconstructor, subject)
    greedy, vectors = {"temperature": 0, "max_new_tokens": 20}, tiny_vectors(4)

    def study():
        """Each model runs after each of the others, also in the middle of a stream."""
        with NLA(av, ar, base_model=subject, generates=True, **vars(ALONE)) as nla:
            said, numbers = nla.verbalizer.explain(vectors, **greedy), []
            for turn in nla.verbalizer.stream(vectors, **greedy):
                said.append(nla.extractor.generate("A text.", **greedy))
                numbers.append(nla.reconstructor.reconstruct([draft.text for draft in turn]))
                numbers.append(nla.extractor.extract("A text.").vectors)
            said += nla.verbalizer.explain(vectors, **greedy)
            models = nla.verbalizer._loaded.model, nla.extractor._loaded.model
            return said, torch.cat(numbers), bytes_of(*models) / bytes_of(models[0])

    wanted_said, wanted_numbers, room = study()
    monkeypatch.setattr("nla_megatron.weights.loading._room_for_weights", lambda: 0)
    said, numbers, room_in_turns = study()
    assert said == wanted_said and room_in_turns == 1 < 1.5 < room
    assert (numbers - wanted_numbers).norm() < 1e-5 * wanted_numbers.norm()
    monkeypatch.setattr("nla_megatron.models.turns.Turns.bring_in", lambda *unused: None)
    assert study()[0] != wanted_said


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("last", [1, 5, 7])
def test_a_models_first_blocks_lie_on_the_stages_that_hold_them_already(last, layout):
    base, layout = made("deep", save_tiny_model, "qwen2", num_hidden_layers=8), LAYOUTS[layout]
    source, _ = share_bases(open_model(base), open_model(base))
    whole, part = load_model(source, layout), load_model(source, layout, up_to=last)
    apart = load_model(replace(source, shared=None), layout, up_to=last)
    assert torch.allclose(run_forward(part, TOKENS), run_forward(apart, TOKENS), atol=1e-5)

    more = bytes_of(whole, part) - bytes_of(whole)
    head = bytes_of(part.output_layer) if part.post_process else 0
    # Blocks 0 and 1 are both the first stage's, and the second may not be empty.
    takes_a_block = last == 1 and part.post_process and not part.pre_process
    assert more == head + takes_a_block * bytes_of(whole.decoder.layers[0])


@one_rank_only
def test_building_a_view_takes_one_blocks_matrices_however_deep_the_model():
    source = open_model(made("deep", save_tiny_model, "qwen2", num_hidden_layers=8))
    hollow, whole = (build_model(Blueprint(source.architecture, ALONE, hollow=x)) for x in (1, 0))
    assert bytes_of(hollow.decoder) < 1.5 * bytes_of(whole.decoder.layers[0])


@one_rank_only
def test_a_base_lasts_as_long_as_its_last_view():
    adapted, plain = share_bases(*map(open_model, adapter_of("qwen2")))
    models = [load_model(adapted, ALONE), load_model(plain, ALONE)]
    addresses = plain.shared.addresses()
    del models[0]
    release_memory()
    assert plain.shared.addresses() == addresses != set()
    models.clear()
    release_memory()
    assert not plain.shared.addresses()


@one_rank_only
def test_only_models_on_one_folder_with_adapters_on_their_blocks_are_shared():
    adapter, base = adapter_of("qwen2")
    tuned = made("tuned", save_tiny_model, "qwen2")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.norm.weight"] += 1
    save_file(tensors, tuned / "model.safetensors")
    on_the_head = made("on the head", save_adapter, base, target_modules=["q_proj", "lm_head"])
    pairs = [(adapter, tuned), (on_the_head, base), adapter_of("qwen3_moe")]
    assert not any(s.shared for pair in pairs for s in share_bases(*map(open_model, pair)))

    lone, nothing = share_bases(open_model(adapter), None)
    assert (lone.shared, nothing) == (None, None)
    link = base.with_name("link")
    link.symlink_to(base)
    assert all(source.shared for source in share_bases(open_model(adapter), open_model(link)))
