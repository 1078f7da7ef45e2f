"""Reading a Hugging Face config so that no option is passed over in silence."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from typing import Any

from nla_megatron.errors import InputError

HARMLESS = """_* *_token_id *_pdrop *dropout* architectures dtype torch_dtype transformers*
id2label label2id return_dict output_* use_cache cache_implementation initializer_*
pretraining_tp is_llama_config unsloth_* model_type n_ctx summary_* task_specific_params
reorder_and_upcast_attn chunk_size_feed_forward gradient_checkpointing tokenizer_class
use_sliding_window sliding_window* max_window_layers feed_forward_proj
router_aux_loss_coef auto_map attn_implementation use_flash_att* problem_type finetuning_task
prefix name_or_path do_sample temperature top_k top_p repetition_penalty max_length min_length
num_beams length_penalty""".split()
"""Options that do not change what a model computes, or that another one spells out."""


class Options:
    """A config that remembers which of its options were read."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self._values.get(name)

    def one_of(self, name: str, *supported: Any) -> Any:
        if (value := self[name]) not in supported:
            raise InputError(
                f"the option {self._prefix}{name}={value!r} is not supported. "
                f"It must be {' or '.join(map(repr, supported))}."
            )
        return value

    def refuse_the_rest(self, but: Iterable[str] = HARMLESS) -> None:
        """Refuse any option that is switched on, and that nothing read."""
        for name, value in self._values.items():
            if value and name not in self._read and not any(fnmatch(name, p) for p in but):
                raise InputError(
                    f"the option {self._prefix}{name}={value!r} is not supported. If it does not "
                    "change what the model computes, delete it from config.json."
                )
