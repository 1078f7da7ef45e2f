"""An export's README.md, with code that runs the model in plain transformers.

What a user wrote enters only as a Python literal on one line, which can end neither its string nor
the code block.
"""

import json
import re
from pathlib import Path

import yaml

from nla_megatron.data.hub import is_local, split_revision, split_subfolder
from nla_megatron.data.precedence import Overrides
from nla_megatron.data.report_file import Report
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.errors import InputError
from nla_megatron.injection.sites import prompt_sites
from nla_megatron.models.architecture import Architecture
from nla_megatron.prompts.markers import encode_prompt, marker_text, settle_marker
from nla_megatron.prompts.templates import INJECT, ar_prompt, av_prompt
from nla_megatron.prompts.tokenizing import (
    Tokenizer,
    as_messages,
    encode_texts,
    end_of_turn_id,
    load_tokenizer,
    render_chat,
)
from nla_megatron.weights.model_source import ModelSource

_LOAD = """\
from transformers import {loader}, AutoTokenizer

FOLDER = "."  # this folder
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {loader}.from_pretrained(FOLDER, dtype="auto")
"""

_LOAD_ADAPTER = """\
from peft import PeftModel
from transformers import {loader}, AutoTokenizer

FOLDER = "."  # this folder
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
base = {loader}.from_pretrained(
    {base!r}, subfolder={subfolder!r}, revision={revision!r}, dtype="auto"
)
model = PeftModel.from_pretrained(base, FOLDER).merge_and_unload()
"""

_VERBALIZER = """\
# Verbalizer

It describes an activation vector of {width} numbers in words{origin}.
{how}

```python
import torch
{load}PROMPT = {prompt!r}


@torch.no_grad()
def explain(vector, max_new_tokens=256):
    {encode}
    sites = {sites}
    vector = torch.as_tensor(vector).to(model.device, torch.float32).reshape(len(sites), -1)
    {rescale}

    def inject({arguments}):
        hidden = {hidden}
        if hidden.shape[1] == len(ids):  # the prompt, and not a later token
            {write}

    with {hook}(inject):
        tokens = model.generate(
            torch.tensor([ids], device=model.device),
            attention_mask=torch.ones(1, len(ids), dtype=torch.long, device=model.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id={ends},
            use_cache={cached},
        )[0, {start} :].tolist()
    text = tokenizer.decode([t for t in tokens if t not in {ends}], skip_special_tokens=True)
    return text.split("<explanation>", 1)[-1].partition("</explanation>")[0].strip()
```
"""

_RECONSTRUCTOR = """\
# Reconstructor

It turns an explanation back into the output of block {layer} (from 0): {width} numbers. It has
blocks 0 to {layer} and a value head. transformers may report that the final norm and the LM head
are missing: neither is used.

```python
import torch
from safetensors.torch import load_file
{load}{body}.{norm} = torch.nn.Identity()
head = load_file(f"{{FOLDER}}/value_head.safetensors")["weight"].float()
PROMPT = {parts!r}  # the text around the explanation


@torch.no_grad()
def reconstruct(explanation):
    ids = tokenizer.encode(explanation.strip().join(PROMPT), add_special_tokens={special})
    hidden = {body}(torch.tensor([ids], device=model.device)).last_hidden_state
    return head @ hidden[0, -1].float().cpu()


def squared_error(explanation, vector):
    pair = torch.stack([reconstruct(explanation), torch.as_tensor(vector).float().cpu()])
    {rescale}
    return (pair[0] - pair[1]).square().mean().item()
```
"""

_PLAIN = """\
# Language model

{why}

```python
{load}```
"""

_EVALUATION = """
## Evaluation

From `nla-megatron evaluate`, on {rows:,} vectors from {documents:,} documents, with 95% intervals.

{findings}| Figure | Value |
| --- | --- |
{figures}"""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SEVERAL_LAYERS = """
This half was trained on the blocks {}. For another of them, change the number in its prompt.
"""
_FOOTER = "\nExported by nla-megatron. It loads in {}.\n"


def write_card(
    folder: Path,
    architecture: Architecture,
    sidecar: Sidecar | None,
    *,
    base: ModelSource | None = None,
    report: Report | None = None,
) -> None:
    """Describe the export in `folder`, whose other files are written. An adapter has a `base`."""
    load = _loading(architecture, base)
    if sidecar is None:
        text = _PLAIN.format(why="It has no sidecar, and so takes no vectors.", load=load)
    else:
        try:
            if architecture.has_value_head:
                text = _reconstructor(folder, architecture, sidecar.example, load)
            else:
                configs = base.hf_folder if base and base.hf_folder else folder
                text = _verbalizer(folder, configs, architecture, sidecar.example, load)
        except InputError:
            why = (
                "There is no code for its vectors here: that takes a tokenizer, and a sidecar "
                "with the prompt, the marker, the mode and the scale."
            )
            text = _PLAIN.format(why=why, load=load)
    if sidecar and sidecar.layers:
        text += _SEVERAL_LAYERS.format(", ".join(map(str, sidecar.layers)))
    text += _evaluation(report) if report else ""
    versions = "4.57 and 5" if architecture.naming.in_version_4 else "5"
    footer = _FOOTER.format("PEFT" if base else f"transformers {versions}")
    (folder / "README.md").write_text(_front_matter(sidecar, base) + text + footer, "utf-8")


def _evaluation(report: Report) -> str:
    return _EVALUATION.format(
        rows=report.vectors.rows,
        documents=report.vectors.documents,
        findings="".join(f"{finding.sentence}\n\n" for finding in report.findings),
        figures="".join(f"| `{name}` | {figure} |\n" for name, figure in report.figures.items()),
    )


def _loading(architecture: Architecture, base: ModelSource | None) -> str:
    loader = f"AutoModelFor{'Seq2SeqLM' if architecture.is_encoder_decoder else 'CausalLM'}"
    if base is None:
        return _LOAD.format(loader=loader)
    name, revision = split_revision(base.lasting_name)
    name, subfolder = (name, "") if is_local(name) else split_subfolder(name)
    load = _LOAD_ADAPTER.format(loader=loader, base=name, subfolder=subfolder, revision=revision)
    if architecture.has_value_head:
        blocks = f"model.{architecture.naming.base_prefix}{architecture.naming.block_prefix}"
        load += f"del {blocks}[{architecture.blocks} :]\n"
    return load


def _front_matter(sidecar: Sidecar | None, adapted: ModelSource | None) -> str:
    fields = {"library_name": "peft" if adapted else "transformers"}
    base = split_revision(adapted.name)[0] if adapted else sidecar and sidecar.base_model
    # The Hub refuses a card whose base model is a path.
    if isinstance(base, str) and re.fullmatch(_HUB_NAME, base) and not Path(base).exists():
        fields["base_model"] = base
    return f"---\n{yaml.safe_dump(fields)}---\n\n"


def _verbalizer(
    folder: Path, configs: Path, architecture: Architecture, recorded: Sidecar, load: str
) -> str:
    tokenizer = load_tokenizer(folder)
    sidecar = settle_marker(Overrides(), recorded, tokenizer, width=architecture.width)
    assert sidecar.marker is not None
    prompt = av_prompt(sidecar).replace(INJECT, marker_text(tokenizer, sidecar))
    ids = encode_prompt(tokenizer, av_prompt(sidecar), sidecar)
    sites, marker = prompt_sites(ids, sidecar.marker), sidecar.marker.token_id
    search = f"[i for i, token in enumerate(ids) if token == {marker}]"
    decoder_blocks = architecture.flags.get("decoder_num_layers") or 0
    layer = sidecar.extract_layer
    return _VERBALIZER.format(
        origin="" if layer is None else f": the output of its subject's block {layer} (from 0)",
        width=architecture.width,
        load=load,
        prompt=prompt,
        encode=_encoding(tokenizer, prompt, ids, sidecar),
        sites=search if ids.count(marker) == len(sites) else sites,
        ends=_end_tokens(configs, tokenizer, architecture),
        # transformers sizes a T5's cache by its encoder.
        cached=decoder_blocks <= architecture.blocks,
        start=1 if architecture.is_encoder_decoder else "len(ids)",
        **_injection(architecture, sidecar),
    )


def _encoding(tokenizer: Tokenizer, prompt: str, ids: list[int], sidecar: Sidecar) -> str:
    """Return the lines that turn `PROMPT` into `ids`."""
    if not tokenizer.chat_template:
        special = _adds_tokens(tokenizer, prompt, sidecar)
        return f"ids = tokenizer.encode(PROMPT, add_special_tokens={special})"
    options = {"add_generation_prompt": True} | sidecar.template_options
    chat = render_chat(tokenizer, as_messages(prompt), **options)
    arguments = ", ".join(f"{name}={value}" for name, value in options.items())
    is_whole = encode_texts(tokenizer, [chat], special=False) == [ids]
    bos = "" if is_whole else "[tokenizer.bos_token_id] + "
    lines = [
        'chat = [{"role": "user", "content": PROMPT}]',
        f"text = tokenizer.apply_chat_template(chat, tokenize=False, {arguments})",
        f"ids = {bos}tokenizer.encode(text, add_special_tokens=False)",
    ]
    return "\n    ".join(lines)


def _adds_tokens(tokenizer: Tokenizer, text: str, sidecar: Sidecar) -> bool:
    """False where the text spells out the BOS that the tokenizer would add."""
    ids = encode_texts(tokenizer, [text], special=sidecar.adds_special_tokens)
    return ids != encode_texts(tokenizer, [text], special=False)


def _injection(architecture: Architecture, sidecar: Sidecar) -> dict[str, str]:
    assert architecture.family is not None
    family, scale = architecture.family, sidecar.injection_scale
    blocks = f"model.{family.base_prefix}{family.block_prefix}"
    blocks = "model.encoder.block" if architecture.is_encoder_decoder else blocks
    unit = "vector = torch.nn.functional.normalize(vector, dim=-1)"
    if sidecar.mode == "add":
        return {
            "how": f"At the prompt's marker, the vector is added to the output of block "
            f"{sidecar.inject_layer} (from 0),\nrescaled to that output's norm.",
            "rescale": unit,
            "hook": f"{blocks}[{sidecar.inject_layer}].register_forward_hook",
            "arguments": "block, inputs, output",
            "hidden": "output[0] if isinstance(output, tuple) else output",
            "write": "old = hidden[0, sites].float()\n            hidden[0, sites] = "
            "(old + old.norm(dim=-1, keepdim=True) * vector).to(hidden)",
        }
    length = "as it is" if scale is None else f"rescaled to norm {scale:g}"
    parts = {
        "how": f"The vector, {length}, replaces the embedding of the prompt's marker.",
        "rescale": "# This model reads raw vectors." if scale is None else f"{unit} * {scale!r}",
        "write": "hidden[0, sites] = vector.to(hidden)",
    }
    if (
        architecture.flags["position_embedding_type"] == "learned_absolute"
        or not family.in_version_4
    ):
        hook = "model.get_input_embeddings().register_forward_hook"
        return parts | {"hook": hook, "arguments": "table, inputs, output", "hidden": "output"}
    # Not the embedding's output, which transformers 4 goes on to scale for Gemma.
    hook = f"{blocks}[0].register_forward_pre_hook"
    return parts | {"hook": hook, "arguments": "block, inputs", "hidden": "inputs[0]"}


def _end_tokens(folder: Path, tokenizer: Tokenizer, architecture: Architecture) -> list[int]:
    if architecture.traits.end_token_ids:
        return list(architecture.traits.end_token_ids)
    files = (folder / name for name in ("generation_config.json", "config.json"))
    recorded = json.loads(next(filter(Path.is_file, files)).read_bytes()).get("eos_token_id")
    ends = recorded if isinstance(recorded, list) else [recorded]
    ends += [end_of_turn_id(tokenizer), tokenizer.eos_token_id]
    return sorted({end for end in ends if isinstance(end, int)})


def _reconstructor(folder: Path, architecture: Architecture, sidecar: Sidecar, load: str) -> str:
    assert architecture.family is not None
    family, width = architecture.family, architecture.width
    hole = "\0" * (len(sidecar.ar_template or "") + 1)  # longer than any text of the template
    scale = sidecar.mse_scale or width**0.5
    rescale = f"pair = torch.nn.functional.normalize(pair, dim=-1) * {scale!r}"
    return _RECONSTRUCTOR.format(
        width=width,
        layer=sidecar.extract_layer if sidecar.layers else architecture.blocks - 1,
        load=load,
        body=f"model.{family.base_prefix}".removesuffix("."),
        norm=family.outer["decoder.final_layernorm.weight"].removesuffix(".weight"),
        parts=ar_prompt(hole, sidecar).split(hole),
        special=_adds_tokens(load_tokenizer(folder), ar_prompt("Text.", sidecar), sidecar),
        rescale="# This model is scored on raw vectors." if sidecar.mse_is_raw else rescale,
    )
