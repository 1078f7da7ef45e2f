"""How activation oracles are prompted. Published ones have no sidecar, so this stands for it."""

from nla_megatron.data.sidecar import Sidecar

MARKER = " ?"


def oracle_prompt(layer: int, question: str, markers: str) -> str:
    """Return a question about vectors of block `layer`, for which `markers` has one each."""
    return f"Layer: {layer}\n{markers} \n{question}"


def oracle_sidecar(layer: int | None) -> Sidecar:
    """Without the vectors' `layer`, which the prompt names, there is none for `explain` to use."""
    question = "What is this text about?"
    template = None if layer is None else oracle_prompt(layer, question, "{injection_char}")
    return Sidecar(
        kind="model",
        role="av",
        mode="add",
        inject_layer=1,
        injection_char=MARKER,
        av_template=template,
        special_tokens=False,
        thinking=False,
    )
