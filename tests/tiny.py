"""Small random models of the real architectures, with a tokenizer and data to match."""

import copy

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from nla_megatron.data.activation_writer import write_activations
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.markers import choose_marker

WIDTH = 32
TEMPLATE = "<c>{injection_char}</c> is"
CHAT = (
    "{% if messages[0].role == 'tool' %}{{ raise_exception('a tool cannot begin') }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

_SHAPE = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
FAMILIES = {
    "llama": _SHAPE
    | {"rope_parameters": _LLAMA3_ROPE, "max_position_embeddings": 16384}
    | {"tie_word_embeddings": True},
    "qwen2": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 16},
    "gemma3_text": _SHAPE
    | {
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        },
    },
    "gpt2": {"n_embd": WIDTH, "n_layer": 4, "n_head": 4, "n_positions": 512},
}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 128}
_EXPERTS = _SHAPE | {"model_type": "qwen3_moe", "head_dim": 16, "moe_intermediate_size": 24}
_EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 2}
_OLMO_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_OLMO_HAS_TWO_ROPES = "full_attention" in transformers.Olmo3Config().rope_parameters
"""Early versions of transformers 5 apply YaRN to its windowed blocks too, and are no reference."""
_DELTA_NET = _SHAPE | {"head_dim": 16, "linear_key_head_dim": 6, "linear_value_head_dim": 10}
_DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
_GEMMA4 = _SHAPE | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5}
_GEMMA4 |= {"final_logit_softcapping": 3.0}
_GEMMA4 |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}
_LARGE_GEMMA4 = _GEMMA4 | {"attention_k_eq_v": True, "num_key_value_heads": 4}
_LARGE_GEMMA4 |= {"num_global_key_value_heads": 2}
MORE_MODELS = {
    "gemma2": _SHAPE
    | {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 5}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_text": _LARGE_GEMMA4
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text": _LARGE_GEMMA4 | {"num_key_value_heads": 2},
    "small gemma4": _GEMMA4
    | {"model_type": "gemma4_text", "num_hidden_layers": 5}
    | {"layer_types": [f"{kind}_attention" for kind in "sliding full full sliding full".split()]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 259},
    "mistral": _SHAPE | {"head_dim": 16, "sliding_window": 9},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {name: x for name, x in _DELTA_NET.items() if name != "intermediate_size"}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"shared_expert_intermediate_size": 40},
    "phi3": _SHAPE | {"sliding_window": 9},
    "olmo2": _SHAPE,
    "olmo3": _SHAPE
    | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"rope_theta": 500000.0, "rope_scaling": _OLMO_YARN if _OLMO_HAS_TWO_ROPES else None},
    "yarn": _SHAPE | {"model_type": "qwen2", "rope_parameters": _YARN},
}
"""tests/models/families_on_ranks.py covers these, and spares the tests that run all `FAMILIES`."""

VARIANTS = {
    "mistral, no window": _SHAPE | {"model_type": "mistral", "sliding_window": None},
    "mistral, some windows": MORE_MODELS["mistral"]
    | {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 2},
    "experts, unnormalised": _EXPERTS
    | {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 7}
    | {"rope_parameters": _YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "factor": None}},
    "gemma2, yarn": MORE_MODELS["gemma2"]
    | {"model_type": "gemma2"}
    | {"rope_parameters": _YARN | {"attention_factor": 1.5, "truncate": False, "beta_fast": 8.0}},
}


def tiny_tokenizer():
    """One token a byte, and one for ω: 259 in all, so that every layout pads the vocabulary."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ïī"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("Ï", "ī")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def save_tiny_model(folder, family="llama", **options):
    tokenizer = tiny_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    values = {"model_type": family} | (FAMILIES | MORE_MODELS | VARIANTS)[family] | ids | options
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a mix-up between them.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith("A_log"):  # as it starts, a state is all but gone after one token
                tensor -= 5
            elif name.endswith("layer_scalar"):
                tensor.uniform_(0.7, 1.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_sidecar(**fields):
    char, marker = choose_marker(tiny_tokenizer(), TEMPLATE)
    known = {"d_model": WIDTH, "extract_layer": 2, "injection_scale": 5.0, "av_template": TEMPLATE}
    return Sidecar(**{"marker": marker, "injection_char": char} | known | fields)


def tiny_vectors(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, WIDTH), dtype=np.float32)


def save_tiny_data(path, rows=32, **fields):
    """Each response names its vector's largest entry, so there is something to learn."""
    vectors = tiny_vectors(rows)
    prompts = [f"{'so ' * (row % 5)}<c><INJECT></c> is" for row in range(rows)]
    columns = {
        "activation_vector": vectors,
        "prompt": [[{"role": "user", "content": prompt}] for prompt in prompts],
        "response": [f"{'n' * (row % 7)}{v.argmax()}" for row, v in enumerate(vectors)],
    }
    write_activations(path, [columns], tiny_sidecar(stage="av_sft", **fields))
    return path


def tiny_tokenizer_with_bos():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return tokenizer


AR_TEMPLATE = "<t>{explanation}</t> means"
HEAD = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0))


def save_tiny_reconstructor(folder, positions=512, **recorded):
    """Blocks 0 to 2, and `HEAD`."""
    save_tiny_model(folder, "gpt2", n_layer=3, n_positions=positions)
    save_file({"weight": HEAD}, folder / "value_head.safetensors")
    sidecar = Sidecar(kind="model", role="ar", d_model=WIDTH, ar_template=AR_TEMPLATE, **recorded)
    save_sidecar(sidecar, folder)
    return folder
