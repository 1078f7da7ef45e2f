"""A tiny model with a SentencePiece-style tokenizer, two end tokens, and a word that overflows."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import save_sidecar
from nla_megatron.prompts.markers import choose_marker
from tests.tiny import CHAT, TEMPLATE, WIDTH, save_tiny_model

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = ["▁cat", "▁dog", "▁boom", "ω"]
PIECES = ["<s>", "</s>", "<unk>", "▁", *string.ascii_lowercase, *BYTES, *WORDS]
ENDS = [1, 7]


def id_of(piece):
    return PIECES.index(piece)


def awkward_tokenizer():
    scores = [(piece, -1.0) for piece in PIECES]
    core = Tokenizer(models.Unigram(scores, unk_id=2, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def save_awkward_model(folder):
    """Its weights fit fp16, but the first MLP's product does not at " boom"."""
    save_tiny_model(folder, vocab_size=len(PIECES), eos_token_id=ENDS, tie_word_embeddings=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    block = model.model.layers[0]
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = block.self_attn.o_proj.weight[0] = 0
        model.model.embed_tokens.weight[id_of("▁boom"), 0] = 10
        block.mlp.gate_proj.weight[:, 0] = block.mlp.up_proj.weight[:, 0] = 300
    model.save_pretrained(folder)
    (tokenizer := awkward_tokenizer()).save_pretrained(folder)
    char, marker = choose_marker(tokenizer, TEMPLATE)
    fields = {"marker": marker, "injection_char": char, "av_template": TEMPLATE}
    save_sidecar(Sidecar(kind="model", d_model=WIDTH, injection_scale=1.0, **fields), folder)
    (folder / "generation_config.json").unlink()
    return folder
