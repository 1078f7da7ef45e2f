"""The parity matrix. Under torchrun, this runs the cells of its world size."""

import contextlib
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

PARTS = {
    "TP2": "--tensor-model-parallel-size 2",
    "SP": "--sequence-parallel",
    "PP2": "--pipeline-model-parallel-size 2",
    "PP4": "--pipeline-model-parallel-size 4",
    "interleaved": "--num-virtual-stages-per-pipeline-rank 2",
    "CP2": "--context-parallel-size 2",
    "CP4": "--context-parallel-size 4",
    "EP2": "--expert-model-parallel-size 2 --moe-router-dtype fp32",
    "distopt": "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    "selective": "--recompute-granularity selective",
    "full": "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    "padded": "--nla-no-packing",
    "hybrid": "--hybrid-layer-pattern *-*-",
    "hybrid-PP2": "--hybrid-layer-pattern *-|*-*- --pipeline-model-parallel-size 2",
    "learned": "--max-position-embeddings 64",
    "untied": "--untie-embeddings-and-output-weights",
    "qk-norm": "--qk-layernorm",
    "window": "--window-size 5,0 --cp-comm-type a2a",
    "bf16": "--bf16",
    "LoRA": "--nla-lora-rank 4",
    "few-targets": "--nla-lora-targets q_proj v_proj up_proj",
    "one-KV-head": "--group-query-attention --num-query-groups 1",
    # And a user's forward step in place of the built-in one.
    "script": "--nla-no-packing --no-gradient-accumulation-fusion",
    "llama-run": """--num-layers 12 --hidden-size 4096 --ffn-hidden-size 14336 --kv-channels 128
        --num-attention-heads 32 --group-query-attention --num-query-groups 1 --swiglu
        --normalization RMSNorm --norm-epsilon 1e-6 --apply-layernorm-1p --disable-bias-linear
        --position-embedding-type rope --rotary-base 1000000 --max-position-embeddings 8192
        --seq-length 8192 --train-samples 100000 --lr-decay-samples 90000 --save nowhere""",
    "gpt-run": """--num-layers 4 --hidden-size 12288 --max-position-embeddings 2048
        --use-mup --mup-embedding-mult 3 --mup-base-hidden-size 64""",
    "moe-run": """--moe-router-score-function sigmoid --moe-router-enable-expert-bias
        --moe-expert-capacity-factor 1 --moe-z-loss-coeff 0.01 --nla-inject-layer 5""",
    "wrong-slice": "",
    "wrong-recompute": "",
}

CELLS = {
    2: [
        "TP2",
        "TP2 SP",
        "TP2 SP padded",
        "TP2 SP script learned",
        "TP2 SP selective qk-norm untied",
        "TP2 SP bf16",
        "PP2",
        "PP2 script full",
        "PP2 interleaved",
        "CP2",
        "CP2 script",
        "CP2 window bf16",
        "distopt",
        "EP2",
        "hybrid",
        "TP2 LoRA one-KV-head",
        "TP2 SP LoRA few-targets script full",
        "PP2 interleaved LoRA full",
        "CP2 LoRA",
    ],
    4: [
        "TP2 SP PP2",
        "TP2 SP PP2 script",
        "TP2 SP CP2 padded selective",
        "TP2 SP EP2 distopt",
        "TP2 SP hybrid-PP2 full",
        "PP2 interleaved distopt full",
        "PP4 script full",
        "CP4 window",
        "CP2 hybrid-PP2",
        "TP2 SP LoRA distopt",
    ],
    8: [
        "TP2 SP PP2 CP2",
        "TP2 SP PP2 CP2 script",
        "TP2 SP PP2 CP2 interleaved distopt full",
    ],
}
REAL_RUNS = {2: ["TP2 SP llama-run", "PP2 llama-run bf16", "TP2 SP gpt-run", "EP2 moe-run"]}
"""With all the flags of a training run, which say what the model is as well as how it is split."""
FAMILIES = {
    2: ["TP2 qwen3_5_text LoRA", "TP2 SP small-gemma4", "PP2 qwen3_5_moe_text padded full"],
    4: ["TP2 SP PP2 qwen3_5_text", "TP2 SP PP2 gemma4_text", "TP2 SP PP2 olmo3"],
}
"""With `--nla-hf-model`, for a family that has layers of its own."""
SABOTAGED = {2: ["TP2 SP padded wrong-slice", "PP2 interleaved full padded wrong-recompute"]}


def run_cell(cell):
    from nla_megatron.models.injector import Injector
    from nla_megatron.training.pretrain import parse
    from nla_megatron.training.script_step import with_injection
    from nla_megatron.verify.proof import verify
    from tests.tiny import save_tiny_model
    from tests.training.plain_pretrain import forward_step

    def keep_the_latest_plan(self, *unused):
        self._recomputed = self._next

    parts, sabotage = cell.split(), contextlib.nullcontext()
    if "wrong-slice" in parts:
        sabotage = mock.patch.object(Injector, "seq_slice", lambda self, plan, length: (0, length))
    if "wrong-recompute" in parts:
        sabotage = mock.patch.object(Injector, "_remember_for_backward_pass", keep_the_latest_plan)
    flags = " ".join(PARTS.get(part, "") for part in parts).split()
    with sabotage, tempfile.TemporaryDirectory() as folder:
        for family in set(parts) - set(PARTS):
            flags += ["--nla-hf-model", str(save_tiny_model(folder, family.replace("-", " ")))]
        args = parse(flags, "verify", None)
        results = verify(args, with_injection(forward_step) if "script" in parts else None)
    return [asdict(result) for result in results]


if __name__ == "__main__":
    from nla_megatron.compat.devices import prepare_machine

    prepare_machine()
    ranks, results = int(os.environ["WORLD_SIZE"]), {}
    tables = CELLS, REAL_RUNS, FAMILIES, SABOTAGED
    for cell in sys.argv[2:] or [cell for table in tables for cell in table.get(ranks, [])]:
        results[cell] = run_cell(cell)
        if os.environ["RANK"] == "0":
            Path(sys.argv[1]).write_text(json.dumps(results))
            for found in results[cell]:
                worst, control = (max(found[key].values()) for key in ("errors", "control"))
                print(f"{cell}: {found['title']}: {worst:.1e}, control {control:.1e}", flush=True)
