"""Tiny models to explore, and, run as a script, what the Python API and `explain` make of them."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from nla_megatron import Extractor, Reconstructor, Verbalizer, cli
from nla_megatron.data.sidecar_files import save_sidecar
from tests.tiny import (
    HEAD,
    save_tiny_model,
    save_tiny_reconstructor,
    tiny_sidecar,
    tiny_tokenizer_with_bos,
)

TEXT, LAYER, NEW_TOKENS = "A é\n<b>!", 2, 8
EDIT, QUESTION = "a dog", "Who is <i>it</i>?"
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
VERBALIZERS, RECONSTRUCTORS, LAYERS = ("av", "other_av"), ("ar", "other_ar"), (LAYER, 1)
TEXTS = ("abcd", "abcdef", "abXd", "Zbcd")
"""Each is a reader's change to the first: more of it, another late word, another early one."""
PATTERN = "[a-g]"
STORY = "A tower was built in Paris, in 1889, and it is still the best known thing in all France"
CLAIMS = "😀 A tower in Paris, from 1889. It stands in New York since 1923.\n"


def save_models(folder):
    _save_talker(folder / "base", "llama", blocks=7)  # enough after LAYER for steering to spread
    _save_talker(folder / "av", "qwen3", blocks=2)
    _save_talker(folder / "other_av", "llama", blocks=2)
    _save_talker(folder / "oracle", "qwen2", blocks=4)
    tiny_tokenizer_with_bos().save_pretrained(folder / "base")
    for name in VERBALIZERS:
        save_sidecar(tiny_sidecar(kind="model", base_model=str(folder / "base")), folder / name)
    save_tiny_reconstructor(folder / "ar")  # which earlier releases open too
    save_tiny_reconstructor(folder / "other_ar", shows_whitespace=True)
    save_file({"weight": HEAD.T.contiguous()}, folder / "other_ar" / "value_head.safetensors")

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
        "by_prefix": {name: _by_prefix(folder, name) for name in VERBALIZERS},
        "explanations": explanations,
        "cosines": scores.cosine.tolist(),
        "fve": scores.fve,
        "edited_cosine": reconstructor.score(EDIT, vectors[7]).cosine.item(),
        "continuation": extractor.generate(TEXT, **greedy),
        "chat_answer": extractor.generate(CHAT, **greedy),
        "oracle_answer": ask(QUESTION, [5, 6, 7]),
        "oracle_explanation": ask("What is this text about?", [0]),
    }


def _by_prefix(folder, name):
    """Return the explanation of the last token of each start of each of `TEXTS`, at each layer."""
    prefixes = sorted({text[:end] for text in TEXTS for end in range(1, len(text) + 1)})
    extractor = Extractor(folder / "base", layer=LAYERS, dtype=torch.float32)
    vectors = torch.stack([extractor.extract(prefix).vectors[-1] for prefix in prefixes], 1)
    verbalizer = Verbalizer(folder / name, dtype=torch.float32)
    found = (verbalizer.explain(each, temperature=0, max_new_tokens=NEW_TOKENS) for each in vectors)
    return {k: dict(zip(prefixes, x, strict=True)) for k, x in zip(LAYERS, found, strict=True)}


def through_explain(folder):
    def explain(verbalizer, name, *flags):
        greedy = ["--temperature=0", f"--max-new-tokens={NEW_TOKENS}", "--nla-fp32"]
        output = f"--output={folder / name}.jsonl"
        cli.main(["explain", str(folder / verbalizer), f"--text={TEXT}", output, *greedy, *flags])

    explain("av", "text", f"--reconstructor={folder / 'ar'}", f"--html={folder / 'text.html'}")
    explain("av", "samples", "--samples=3", "--temperature=1")
    explain("oracle", "oracle", *oracle_flags(folder))


def through_evaluate(folder):
    """The first row is `STORY`, whose explanation ends by quoting what the subject writes next."""
    extractor = Extractor(folder / "base", layer=LAYER, generates=True, dtype=torch.float32)
    next_words = extractor.generate(STORY, temperature=0, max_new_tokens=32)
    prediction = re.match(r".*?\w", next_words)[0]
    rows = [(STORY, f'{CLAIMS}Next is "France{prediction}".')]
    rows += [(f"Text number {number}", "A text.") for number in range(40)]
    with (data := folder / "explained.jsonl").open("w") as file:
        for text, explanation in rows:
            vector = extractor.extract(text).vectors[-1].tolist()
            row = {"detokenized_text_truncated": text, "explanation": explanation}
            print(json.dumps(row | {"activation_vector": vector}), file=file)
    models = [f"--reconstructor={folder / 'ar'}", f"--base-model={folder / 'base'}"]
    cli.main(["evaluate", str(data), *models, f"--output={folder / 'evaluated'}", "--nla-fp32"])


def through_scan(folder):
    """More transcripts than one page lists. The last two are chats, which share an id."""
    rows = [{"id": f"text {n}", "text": f"No {n}", "kind": "<b>plain</b>"} for n in range(52)]
    for answer in ("Yes", "No, never"):
        messages = [*CHAT, {"role": "assistant", "content": answer}]
        rows.append({"id": "chat", "messages": messages, "kind": "chat"})
    corpora = [folder / "texts.jsonl", folder / "chats.jsonl"]
    for corpus, some in zip(corpora, (rows[:-2], rows[-2:]), strict=True):
        corpus.write_text("\n".join(map(json.dumps, some)))
    flags = "--id-column=id --keep kind --at=random:2 --samples=3 --nla-fp32".split()
    flags += [f"--max-new-tokens={NEW_TOKENS}", f"--output={folder / 'scan'}"]
    cli.main(["scan", *map(str, (folder / "av", *corpora)), *flags])
    hits = ["--by=kind", f"--regex={PATTERN}", f"--hits={folder / 'hits.jsonl'}"]
    cli.main(["search", str(folder / "scan"), *hits])


def oracle_flags(folder):
    return ["--nla-oracle", f"--base-model={folder / 'base'}", f"--nla-extract-layer={LAYER}"]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "api.json").write_text(json.dumps(through_the_api(folder)))
    through_explain(folder)
    through_evaluate(folder)
    through_scan(folder)
