"""How activation oracles are prompted. Published ones have no sidecar, so this stands for it."""

from nla_megatron.data.sidecar import Sidecar


def oracle_prompt(layer: int, question: str, markers: str) -> str:
    """Return a question about vectors of block `layer`, for which `markers` has one each."""
    return f"Layer: {layer}\n{markers} \n{question}"


def oracle_sidecar(layer: int | None) -> Sidecar:
    """The vectors' `layer` is part of the prompt that `explain` uses."""
    question = "What is this text about?"
    return Sidecar(
        kind="model",
        role="av",
        mode="add",
        inject_layer=1,
        injection_char=" ?",
        av_template=oracle_prompt(layer or 0, question, "{injection_char}"),
        special_tokens=False,
        thinking=False,
    )
