"""Models whose answers depend on their vectors, and Hugging Face's greedy answers to them."""

import json
import traceback
from pathlib import Path

import torch
import transformers

from nla_megatron.data.sidecar_files import load_sidecar, save_sidecar
from nla_megatron.prompts.markers import encode_prompt, marker_text
from nla_megatron.prompts.templates import INJECT
from nla_megatron.prompts.tokenizing import end_of_turn_id
from tests.reference import injected, load_reference
from tests.tiny import save_tiny_model, tiny_sidecar

PREAMBLE = "Say what the vector below stands for, in a word: "
PROMPT = f"{PREAMBLE}<c>{INJECT}</c> is"


def save_verbalizer(folder, family="llama", mode="replace"):
    """Large weights make it chaotic, so that any slip in injection changes its greedy answer."""
    save_tiny_model(folder, family, initializer_range=0.4, tie_word_embeddings=False)
    template = PROMPT.replace(INJECT, "{injection_char}")
    fields = {"mode": mode, "inject_layer": 1 if mode == "add" else None, "av_template": template}
    save_sidecar(tiny_sidecar(kind="model", role="av", **fields), folder)
    return folder


class Reference:
    """Hugging Face's `generate` on `inputs_embeds`, in fp32 on CPU."""

    def __init__(self, model, sidecar=None):
        self.model, self.sidecar = load_reference(model), load_sidecar(sidecar or model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.end = end_of_turn_id(self.tokenizer)

    def ids(self, prompt):
        """Tokenize raw text, or a list of messages."""
        if not isinstance(prompt, str):
            return encode_prompt(self.tokenizer, prompt, self.sidecar)
        marker = marker_text(self.tokenizer, self.sidecar)
        return self.tokenizer.encode(prompt.replace(INJECT, marker))

    def embedded(self, ids, vectors, shift=0):
        marked = [i for i, token in enumerate(ids) if token == self.sidecar.marker.token_id]
        sites = [(0, position + shift) for position in marked]
        vectors = [torch.tensor(v) for v in vectors]
        vectors = [v / v.norm() * self.sidecar.injection_scale for v in vectors]
        how = (self.sidecar.mode or "replace", self.sidecar.inject_layer)
        return injected(self.model, torch.tensor([ids]), sites, vectors, *how)

    def answer(self, prompt, vectors=(), *, new=8, shift=0):
        """Return the new tokens and their log-probabilities. `shift` misplaces the vectors."""
        with torch.no_grad(), self.embedded(self.ids(prompt), vectors, shift) as x:
            out = self.model.generate(
                inputs_embeds=x,
                max_new_tokens=new,
                do_sample=False,
                eos_token_id=self.end,
                pad_token_id=self.end,
                return_dict_in_generate=True,
                output_logits=True,
            )
        return out.sequences[0].tolist(), torch.cat(out.logits).log_softmax(-1).amax(-1).tolist()

    def log_probs(self, prompt, vectors, tokens, *, shift=0):
        """Return those of an answer that rounding may have led elsewhere than the greedy one."""
        with torch.no_grad(), self.embedded(self.ids(prompt) + tokens, vectors, shift) as x:
            logits = self.model(inputs_embeds=x).logits[0, -len(tokens) - 1 : -1]
        return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()

    def text(self, *args, **options):
        return self.tokenizer.decode(self.answer(*args, **options)[0], skip_special_tokens=True)


def engine_config():
    """Few graphs, as capturing is slow. Any such option makes a `Generator` use its engine."""
    return {"num_cuda_graphs": 2 if torch.cuda.is_available() else None}


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def run_checks(checks, report):
    """Run `{name: function}` in this rank, and write each one's traceback, or None, to `report`."""
    results = {}
    for name, check in checks.items():
        try:
            results[name] = check()
        except Exception:
            results[name] = traceback.format_exc()
        Path(report).write_text(json.dumps(results))
