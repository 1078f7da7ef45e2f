"""Checking a data file as training would, with no model."""

from nla_megatron.data.activations import open_activations
from nla_megatron.data.bad_rows import check_vectors
from nla_megatron.data.precedence import Overrides, merge_sidecars
from nla_megatron.data.sidecar import Sidecar
from nla_megatron.data.sidecar_files import find_sidecar, load_sidecar
from nla_megatron.errors import InputError
from nla_megatron.prompts.markers import check_tokenizer
from nla_megatron.prompts.samples import Samples, check_samples
from nla_megatron.prompts.tokenizing import load_tokenizer


def check_file(
    path: str,
    *,
    tokenizer: str | None = None,
    sidecar: str | None = None,
    max_length: int | None = None,
) -> str:
    """Run the checks that suit the file's stage, and return a line that says what it holds."""
    data = open_activations(path)
    settings = merge_sidecars(Overrides(sidecar=sidecar), data=find_sidecar(path), width=data.width)
    widths = f"vectors of width {data.width}" if data.width else "vectors"
    summary = f"{path}: OK. {len(data):,} rows, {data.counts.sum():,} {widths}"

    has_text = {"prompt", "response"} & set(data.columns)
    if not has_text and settings.stage not in ("av_sft", "ar_sft"):
        check_vectors(data, d_model=settings.d_model)
        if tokenizer:
            check_tokenizer(load_tokenizer(tokenizer), settings)
        return f"{summary}, no prompts."

    if settings == Sidecar() and data.width:
        load_sidecar(path)  # raises, and says where one belongs
    if not (name := tokenizer or settings.base_model):
        raise InputError(f"no base model is recorded for {path}. Name one with --tokenizer.")
    responses = "response" in data.columns or settings.stage == "av_sft"
    samples = Samples(data, load_tokenizer(name), settings, responses=responses)
    check_samples(samples, max_length=max_length)
    lengths = samples.lengths()
    note = "" if responses or settings.role == "ar" else ", no responses"
    return f"{summary}, {lengths.sum():,} tokens ({lengths.min()} to {lengths.max()} a row){note}."
