"""Tiny models to explore, and, run as a script, what the Python API and `explain` make of them."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from nla_megatron import Extractor, Reconstructor, Verbalizer, cli
from nla_megatron.data.sidecar_files import save_sidecar
from tests.tiny import (
    save_tiny_model,
    save_tiny_reconstructor,
    tiny_sidecar,
    tiny_tokenizer_with_bos,
)

TEXT, LAYER, NEW_TOKENS = "A é\n<b>!", 2, 8
EDIT, QUESTION = "a dog", "Who is <i>it</i>?"
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]


def save_models(folder):
    _save_talker(folder / "base", "llama", blocks=7)  # enough after LAYER for steering to spread
    _save_talker(folder / "av", "qwen3", blocks=2)
    _save_talker(folder / "oracle", "qwen2", blocks=4)
    tiny_tokenizer_with_bos().save_pretrained(folder / "base")
    save_sidecar(tiny_sidecar(kind="model", base_model=str(folder / "base")), folder / "av")
    save_tiny_reconstructor(folder / "ar")

    # An oracle's marker is " ?", which takes the place of the one token of two bytes.
    file = folder / "oracle" / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    tokenizer["model"]["vocab"]["Ġ?"] = tokenizer["model"]["vocab"].pop("Ïī")
    tokenizer["model"]["merges"] = [["Ġ", "?"]]
    file.write_text(json.dumps(tokenizer))


def _save_talker(folder, family, *, blocks):
    """It is chaotic, and never stops by itself, so that a test can always find it at work."""
    options = {"tie_word_embeddings": False, "max_position_embeddings": 16384}
    save_tiny_model(folder, family, num_hidden_layers=blocks, initializer_range=0.4, **options)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][:2] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def through_the_api(folder):
    fp32, greedy = {"dtype": torch.float32}, {"temperature": 0, "max_new_tokens": NEW_TOKENS}
    extractor = Extractor(folder / "base", layer=LAYER, generates=True, **fp32)
    reconstructor = Reconstructor(folder / "ar", **fp32)
    oracle = Verbalizer(folder / "oracle", oracle=True, **fp32)

    vectors = extractor.extract(TEXT).vectors[1:]  # the page, like `explain`, leaves out the BOS
    explanations = Verbalizer(folder / "av", **fp32).explain(vectors, **greedy)
    scores = reconstructor.score(explanations, vectors)

    def ask(question, rows):
        prompt = f"Layer: {LAYER}\n{'<INJECT>' * len(rows)} \n{question}"
        return oracle.ask(prompt, vectors[rows], **greedy)

    return {
        "explanations": explanations,
        "cosines": scores.cosine.tolist(),
        "fve": scores.fve,
        "edited_cosine": reconstructor.score(EDIT, vectors[7]).cosine.item(),
        "continuation": extractor.generate(TEXT, **greedy),
        "chat_answer": extractor.generate(CHAT, **greedy),
        "oracle_answer": ask(QUESTION, [5, 6, 7]),
        "oracle_explanation": ask("What is this text about?", [0]),
    }


def through_explain(folder):
    def explain(verbalizer, name, *flags):
        greedy = ["--temperature=0", f"--max-new-tokens={NEW_TOKENS}", "--nla-fp32"]
        output = f"--output={folder / name}.jsonl"
        cli.main(["explain", str(folder / verbalizer), f"--text={TEXT}", output, *greedy, *flags])

    explain("av", "text", f"--reconstructor={folder / 'ar'}", f"--html={folder / 'text.html'}")
    explain("oracle", "oracle", *oracle_flags(folder))


def oracle_flags(folder):
    return ["--nla-oracle", f"--base-model={folder / 'base'}", f"--nla-extract-layer={LAYER}"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "api.json").write_text(json.dumps(through_the_api(folder)))
    through_explain(folder)
