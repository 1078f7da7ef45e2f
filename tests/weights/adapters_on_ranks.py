"""Run by test_adapters.py: PEFT is the reference for loading, training and exporting adapters."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

from nla_megatron import Extractor, InputError, Reconstructor, Verbalizer
from nla_megatron.compat.devices import device, prepare_machine
from nla_megatron.data.oracle import oracle_prompt
from nla_megatron.data.precedence import Overrides, settle_injection
from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.models.forward import run_forward
from nla_megatron.models.lora_settings import Lora
from nla_megatron.prompts.samples import Sample
from nla_megatron.runtime.layout import Layout
from nla_megatron.runtime.ranks import by_first_rank, join_ranks
from nla_megatron.training.optimization import Optimization
from nla_megatron.weights.conversion import convert
from nla_megatron.weights.loading import load_model
from nla_megatron.weights.model_source import open_model
from tests.adapters import load_adapter, save_adapter, save_easy_reconstructor, with_adapter
from tests.generation.encoder_decoder.t5 import save_tiny_t5
from tests.gradients import their_tensors
from tests.on_ranks import RANKS, one_rank_only, shared_folder
from tests.reference import block_output, injected, load_reference
from tests.tiny import (
    AR_TEMPLATE,
    FAMILIES,
    HEAD,
    MORE_MODELS,
    WIDTH,
    save_tiny_model,
    tiny_sidecar,
    tiny_tokenizer_with_bos,
    tiny_vectors,
)
from tests.verbalizers import PROMPT, Reference, chat, save_verbalizer

prepare_machine()
join_ranks()

from nla_megatron.training.learner import Learner  # noqa: E402
from nla_megatron.training.objectives import next_token  # noqa: E402
from nla_megatron.weights.pieces import pieces  # noqa: E402

FOLDER, FP32 = shared_folder(), {"dtype": torch.float32}
ALONE = Layout(**FP32)
TP = replace(ALONE, tensor_model_parallel_size=2)
LAYOUTS = {
    1: {"alone": ALONE},
    2: {
        "TP2": TP,
        "TP2+SP": replace(TP, sequence_parallel=True),
        "PP2": replace(ALONE, pipeline_model_parallel_size=2),
    },
}[RANKS]
TOKENS = torch.randint(2, 259, (2, 24), generator=torch.Generator().manual_seed(0))

OPTIONS = {
    "all-linear": {},
    "rsLoRA": {"use_rslora": True, "lora_dropout": 0.05},
    "a few targets": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "a pattern of targets": {"target_modules": r".*\.[13]\..*\.(k|down)_proj"},
    "some layers": {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": [0, 3]},
    "less some": {"exclude_modules": ["layers.1.mlp.up_proj", "o_proj"]},
    "patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2, r"layers\.2\..*_proj": 7},
        "alpha_pattern": {"gate_proj": 20, "^model.layers.0.self_attn.q_proj": 1},
    },
}
EVERYTHING = OPTIONS["patterns"] | {"exclude_modules": ["layers.1.mlp.up_proj", "k_proj"]}
GPT2 = {"use_rslora": True, "rank_pattern": {"mlp.c_proj": 2}, "alpha_pattern": {"c_attn": 9}}
CASES = {f"llama, {name}": ("llama", options) for name, options in OPTIONS.items()}
CASES |= {family: (family, EVERYTHING) for family in FAMILIES | MORE_MODELS if family != "yarn"}
CASES |= {
    "gpt2": ("gpt2", GPT2),
    "phi3": ("phi3", {"use_rslora": True, "rank_pattern": {"gate_up_proj": 2}}),
    "qwen3_moe": ("qwen3_moe", {"use_rslora": True, "alpha_pattern": {"q_proj": 20}}),
    "qwen3_moe, attention": ("qwen3_moe", {"target_modules": ["q_proj", "o_proj"]}),
    "qwen3_moe, down": ("qwen3_moe", {"target_modules": ["down_proj"]}),
}
if RANKS > 1:
    CASES = {name: CASES[name] for name in ("qwen2", "gpt2", "qwen3_5_text", "gemma4_unified_text")}


def made(name, save, *arguments, **options):
    """Return the folder `name`, which `save` fills once for all ranks."""
    folder = FOLDER / name
    by_first_rank(lambda: folder.exists() or bool(save(folder, *arguments, **options)))
    return folder


def adapter_of(case):
    family, options = CASES[case]
    base = made(family, save_tiny_model, family)
    return made(f"adapter {case}", save_adapter, base, **options), base


@torch.no_grad()
def logits_error(source, reference, layout=ALONE):
    ours = run_forward(load_model(source, layout), TOKENS)[..., :259].cpu()
    return (ours - reference(TOKENS).logits).abs().max().item()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_pefts_logits(case, layout):
    adapter, base = adapter_of(case)
    reference = load_adapter(adapter, base)
    print(case, error := logits_error(open_model(adapter), reference, LAYOUTS[layout]))
    assert error < 1e-4
    with torch.no_grad():
        adapted = reference(TOKENS).logits
        with reference.disable_adapter():
            assert (adapted - reference(TOKENS).logits).abs().max() > 1e-2


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_peft_reads_an_export_back_to_the_same_logits(case):
    adapter, base = adapter_of(case)
    export, merge = FOLDER / f"export {case}", case in ("qwen3_moe", "qwen3_moe, down")
    if merge:
        with pytest.raises(InputError, match="only be written merged"):
            convert(open_model(adapter), export, ALONE, None)
    convert(open_model(adapter), export, ALONE, None, merge=merge)
    exported = load_reference(export) if merge else load_adapter(export, base)
    wanted = load_adapter(adapter, base)(TOKENS).logits
    assert (exported(TOKENS).logits - wanted).abs().max() < 1e-4


SOME = ["q_proj", "down_proj"]
BEYOND_THE_BLOCKS = {  # the llama, the gemma and GPT-2 have tied embeddings
    "saved head": ("llama", {"modules_to_save": ["lm_head"]}),
    "saved embedding": ("llama", {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved parts": (
        "qwen2",
        {"target_modules": SOME, "modules_to_save": ["k_proj", "norm", "lm_head"]},
    ),
    "saved gpt2": (
        "gpt2",
        {"target_modules": ["c_fc"], "modules_to_save": ["c_attn", "wpe", "ln_f"]},
    ),
    "on the head": ("llama", {"target_modules": [*SOME, "lm_head"]}),
    "only on the head": ("qwen2", {"target_modules": ["lm_head"]}),
    "on the embedding": ("gemma3_text", {"target_modules": [*SOME, "embed_tokens"]}),
    "on both, tied": (
        "llama",
        {"target_modules": [*SOME, "embed_tokens"], "ensure_weight_tying": True},
    ),
    "copies": ("llama", {}),
    "changed copies": ("llama", {}),
}


@pytest.mark.parametrize("case", BEYOND_THE_BLOCKS)
@torch.no_grad()
def test_saved_modules_and_adapted_embeddings_give_pefts_logits_and_survive_a_merge(case):
    family, options = BEYOND_THE_BLOCKS[case]
    base = made(family, save_tiny_model, family)

    def save(folder):
        model = with_adapter(load_reference(str(base)), **options)
        if case == "changed copies":
            model.get_input_embeddings().weight.mul_(2)
        model.save_pretrained(folder, save_embedding_layers="copies" in case or "auto")

    source = open_model(adapter := made(case, save))
    reference, layout = load_adapter(adapter, base), LAYOUTS.get("TP2", ALONE)
    assert logits_error(source, reference, layout) < 1e-4
    assert logits_error(source.base, reference, layout) > 1e-2
    if RANKS == 1:
        with pytest.raises(InputError, match="only be written merged"):
            convert(source, FOLDER / f"{case} merged", layout, None)
        convert(source, merged := FOLDER / f"{case} merged", layout, None, merge=True)
        assert logits_error(source, exported := load_reference(merged)) < 1e-4
        source.keep_files(run := FOLDER / f"{case} run")  # as training it in full does
        kept = json.loads((run / "huggingface" / "config.json").read_text())
        assert kept["tie_word_embeddings"] == exported.config.tie_word_embeddings


@one_rank_only
@torch.no_grad()
def test_an_adapter_on_an_adapter_is_exported_as_one_or_merged():
    lower, base = adapter_of("llama, a few targets")
    both = with_adapter(load_adapter(lower, base).merge_and_unload(), seed=1, r=3)
    both.peft_config["default"].base_model_name_or_path = str(lower)
    both.save_pretrained(upper := FOLDER / "upper", save_embedding_layers=False)
    assert logits_error(open_model(upper), both) < 1e-4
    convert(open_model(upper), one := FOLDER / "one", ALONE, None)
    convert(open_model(upper), whole := FOLDER / "whole", ALONE, None, merge=True)
    assert json.loads((one / "adapter_config.json").read_text())["base_model_name_or_path"] == str(
        base
    )
    for model in (load_adapter(one, base), load_reference(whole)):
        assert (model(TOKENS).logits - both(TOKENS).logits).abs().max() < 1e-4


@one_rank_only
@torch.no_grad()
def test_a_t5s_adapter_is_merged_as_peft_merges_it():
    save_tiny_t5(base := FOLDER / "t5", flan=True)
    adapted = with_adapter(transformers.AutoModelForSeq2SeqLM.from_pretrained(str(base)))
    adapted.save_pretrained(FOLDER / "t5 adapter")
    convert(
        open_model(FOLDER / "t5 adapter"), whole := FOLDER / "t5 whole", ALONE, None, merge=True
    )
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(whole)
    ours, theirs = (
        m.eval()(input_ids=TOKENS % 50, decoder_input_ids=TOKENS % 50) for m in (merged, adapted)
    )
    assert (ours.logits - theirs.logits).abs().max() < 1e-3


@one_rank_only
@torch.no_grad()
def test_an_adapter_on_a_model_with_a_vision_tower_is_loaded_and_exported():
    text = transformers.AutoConfig.from_pretrained(
        made("gemma3_text", save_tiny_model, "gemma3_text")
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base := FOLDER / "gemma3")
    adapted = with_adapter(load_reference(str(base))).eval()
    for name, parameter in adapted.named_parameters():
        parameter *= not ("vision_tower" in name and "lora_B" in name)
    adapted.save_pretrained(adapter := FOLDER / "gemma3 adapter")
    assert logits_error(open_model(adapter), adapted) < 1e-4
    convert(open_model(adapter), export := FOLDER / "gemma3 export", ALONE, None)
    assert (load_adapter(export, base)(TOKENS).logits - adapted(TOKENS).logits).abs().max() < 1e-4


@one_rank_only
def test_in_bf16_a_merged_weight_is_rounded_once():
    model = load_reference(made("llama", save_tiny_model, "llama")).bfloat16()
    model.save_pretrained(base := FOLDER / "bf16")
    save_adapter(adapter := FOLDER / "on bf16", base)
    merged = load_adapter(adapter, base).merge_and_unload().model.layers[2].mlp.down_proj.weight
    ours = load_model(open_model(adapter), Layout(dtype=torch.bfloat16))
    weight = ours.decoder.layers[2].mlp.linear_fc2.weight.cpu()
    assert (weight != merged.bfloat16()).float().mean() < 0.005  # a few sums lie on a tie


def save_calm_model(folder, family):
    """A random Gemma 4 amplifies rounding: Hugging Face's own gradients in fp32 are up to 4e-5 from
    its float64 ones. With smaller norms after its sublayers, they are within 5e-6.
    """
    model = load_reference(save_tiny_model(folder, family))
    for name, weight in model.named_parameters():
        if "gemma4" in family and ".post_" in name:
            weight.data *= 0.2
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("family", "mode", "targets"),
    [
        ("qwen2", "replace", None),
        ("qwen2", "add", ["q_proj", "v_proj", "up_proj"]),
        ("gpt2", "add", None),
        ("phi3", "replace", None),
        ("olmo2", "add", None),
        ("gemma4_unified_text", "add", None),
        *[("small gemma4", "replace", ["q_proj", "k_proj", "down_proj"])] * (RANKS == 1),
        ("qwen3_5_text", "replace", None),
        *[
            ("olmo3", "replace", None),
            ("qwen3_5_moe_text", "add", ["in_proj_qkv", "out_proj", "q_proj", "o_proj"]),
            ("gemma4_text", "replace", ["q_proj", "k_proj", "o_proj"]),
        ]
        * (RANKS == 1),
        ("qwen3_5_text", "add", ["in_proj_z", "in_proj_a", "q_proj", "v_proj"]),
        *[("gemma3_text", "replace", None), ("qwen3_moe", "add", ["k_proj", "o_proj"])]
        * (RANKS == 1),
    ],
)
def test_adapters_gradients_and_their_norm_are_pefts_and_a_moved_sites_are_not(
    family, mode, targets, layout
):
    source = open_model(base := made(f"calm {family}", save_calm_model, family))
    reference = with_adapter(load_reference(base), target_modules=targets or "all-linear").eval()
    lora = Lora.of(source.architecture, 4, 6, targets)
    sidecar = settle_injection(Overrides(mode=mode), tiny_sidecar(kind="model"), width=WIDTH)
    model = load_model(source, LAYOUTS[layout], sidecar, lora=lora)
    trained = [piece for piece in pieces([model]) if piece.name.startswith("adapters.")]
    for piece in trained:
        piece.data.copy_(
            their_tensors(piece.name, lora, reference, source, torch.detach)[piece.where]
        )
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    assert all(name in frozen or "adapters." in name for name, _ in model.named_parameters())

    vectors = torch.tensor(tiny_vectors(2))
    plain, scaled = reference.base_model.model.double(), 5 * F.normalize(vectors.double())
    plain.set_experts_implementation("eager")  # the others take no float64
    with injected(plain, TOKENS, [(0, 5), (1, 5)], scaled, mode) as embeddings:
        logits = plain(inputs_embeds=embeddings).logits[:, 9:-1]
    (loss := F.cross_entropy(logits.flatten(0, 1), TOKENS[:, 10:].flatten())).backward()
    norm = torch.stack([p.grad.norm() for p in plain.parameters() if p.requires_grad]).norm()

    learner = Learner(model, Optimization(lr=0.0, train_iters=2, micro_batch_size=1, clip_grad=0))

    def step(site):
        samples = [
            Sample(t.tolist(), 10, [site], v[None].numpy())
            for t, v in zip(TOKENS, vectors, strict=True)
        ]
        figures, errors = learner.step(samples, next_token), []
        for piece in pieces([model], lambda p: getattr(p, "main_grad", p)):
            if piece.name.startswith("adapters."):
                whole = their_tensors(piece.name, lora, reference, source, lambda p: p.grad)
                errors.append((piece.data.cpu() - whole[piece.where]).norm() / whole.norm())
        dist.all_reduce(worst := max(errors).to(device()), dist.ReduceOp.MAX)
        return figures, worst.item()

    figures, error = step(5)
    print(family, mode, layout, error)
    assert figures == pytest.approx({"lm loss": loss.item(), "grad_norm": norm.item()}, rel=1e-5)
    assert error < 1e-5
    assert step(6)[1] > 1e-2
    assert not any(hasattr(model.get_parameter(name), "main_grad") for name in frozen)


@one_rank_only
def test_steps_change_the_adapters_and_not_one_bit_of_the_base():
    source = open_model(made("llama", save_tiny_model, "llama"))
    model = load_model(source, ALONE, lora=Lora.of(source.architecture, 2))
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    assert logits_error(source, reference := load_reference(source.name)) < 1e-4
    logits = run_forward(model, TOKENS)
    assert torch.allclose(logits[..., :259].cpu(), reference(TOKENS).logits, atol=1e-4)
    learner = Learner(model, Optimization(lr=0.01, train_iters=3, weight_decay=0.1))
    for _ in range(3):
        learner.step([Sample(TOKENS[0].tolist(), 4, [], np.empty((0, WIDTH)))], next_token)
    changed = {n for n, p in model.named_parameters() if not torch.equal(p, before[n])}
    assert changed == {name for name in before if name.startswith("adapters.")}
    assert not torch.equal(run_forward(model, TOKENS), logits)
    with model.adapters.off():
        assert torch.equal(run_forward(model, TOKENS), logits)


def run_card(folder):
    [code] = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(code.replace('FOLDER = "."', f"FOLDER = {str(folder)!r}"), names := {})
    return names


@one_rank_only
def test_an_easynla_verbalizer_loads_from_its_run_with_its_base_named():
    base = made("verbalizer", save_verbalizer, "qwen3", "add")
    run = FOLDER / "easy run"
    adapter = save_adapter(run / "iter_000200", base, use_rslora=True)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "/workspace/their/model"
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    template = load_sidecar(base).av_template
    save_sidecar(tiny_sidecar(kind="dataset", stage="rl", av_template=template), run)

    with pytest.raises(InputError, match=r"/workspace/their/model.*--nla-adapter-base"):
        Verbalizer(adapter, mode="add")
    with pytest.raises(InputError, match="--nla-mode add"):
        Verbalizer(adapter, adapter_base=base)
    reference = Reference(base)
    unadapted = [reference.text(chat(PROMPT), [v]).strip() for v in tiny_vectors(3)]
    reference.model = load_adapter(adapter, base).base_model.model
    wanted = [reference.text(chat(PROMPT), [v]).strip() for v in tiny_vectors(3)]
    with Verbalizer(adapter, adapter_base=base, mode="add", **FP32) as verbalizer:
        assert verbalizer.explain(tiny_vectors(3), temperature=0, max_new_tokens=8) == wanted
    assert wanted != unadapted

    source = open_model(adapter, base)
    convert(source, export := FOLDER / "easy export", ALONE, replace(source.sidecar, mode="add"))
    explain = run_card(export)["explain"]
    assert [explain(vector, max_new_tokens=8) for vector in tiny_vectors(3)] == wanted


@one_rank_only
def test_an_easynla_reconstructor_reads_without_a_bos_and_is_exported():
    base = save_tiny_model(FOLDER / "with bos", "llama")
    (tokenizer := tiny_tokenizer_with_bos()).save_pretrained(base)
    reference = save_easy_reconstructor(
        folder := FOLDER / "easy ar" / "iter_000100" / "critic", base
    )
    sidecar = tiny_sidecar(
        kind="dataset", stage="rl", base_model=str(base), ar_template=AR_TEMPLATE
    )
    save_sidecar(sidecar, FOLDER / "easy ar")
    ids = tokenizer.encode("<t>a cat</t> means", add_special_tokens=False)
    wanted = HEAD @ block_output(reference, ids, 2)[-1]

    source = open_model(folder)
    convert(source, export := FOLDER / "ar export", ALONE, source.sidecar)
    convert(
        open_model(export), whole := FOLDER / "ar whole", ALONE, load_sidecar(export), merge=True
    )
    save_sidecar(sidecar, merged_by_them := shutil.copytree(whole, FOLDER / "ar merged by them"))
    for model in (folder, export, whole, merged_by_them):
        with Reconstructor(model, **FP32) as reconstructor:
            assert torch.allclose(reconstructor.reconstruct("a cat")[0], wanted, atol=1e-4), model
    assert torch.allclose(run_card(export)["reconstruct"]("a cat"), wanted, atol=1e-4)


@one_rank_only
def test_an_oracle_needs_one_flag_and_does_not_think():
    base = save_tiny_model(FOLDER / "subject", "qwen3", initializer_range=0.4, vocab_size=260)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([" ?"])
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    tokenizer.save_pretrained(base)
    adapter = save_adapter(FOLDER / "oracle", base)
    with Extractor(base, layer=2, **FP32) as extractor:
        vectors = extractor.extract("a text").vectors[-3:]

    text = "<s>user\nLayer: 2\n ? ? ? \nWho is it?</s><s>assistant\n<think></think>"
    ids = torch.tensor([tokenizer.encode(text)])
    sites = [(0, at) for at in range(ids.shape[1]) if ids[0, at] == 259]
    model = load_adapter(adapter, base).base_model.model
    with torch.no_grad(), injected(model, ids, sites, vectors, "add") as embeddings:
        said = model.generate(inputs_embeds=embeddings, max_new_tokens=8, do_sample=False)
    with Verbalizer(adapter, oracle=True, **FP32) as oracle:
        question = oracle_prompt(2, "Who is it?", "<INJECT>" * 3)
        answer = oracle.ask(question, vectors, temperature=0, max_new_tokens=8)
    assert answer == tokenizer.decode(said[0], skip_special_tokens=True).strip()
