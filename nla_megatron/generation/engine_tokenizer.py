"""A Hugging Face tokenizer, in the shape that Megatron's engine and server expect."""

import json
from types import SimpleNamespace

from nla_megatron.compat.engine_seams import wrapped_tokenizer
from nla_megatron.prompts.tokenizing import Tokenizer, encode_texts, end_of_turn_id
from nla_megatron.weights.model_source import ModelSource


class EngineTokenizer:
    """Megatron's own wrapper would load the files again, and knows no end-of-turn token."""

    def __init__(self, source: ModelSource) -> None:
        tokenizer = source.tokenizer
        self._tokenizer = SimpleNamespace(tokenizer=tokenizer)  # where the server looks for it
        self.vocab_size = source.architecture.vocab_size
        if source.architecture.family is None:  # Megatron may have recorded only the padded size
            self.vocab_size = min(self.vocab_size, len(tokenizer))
        self.bos = tokenizer.bos_token_id
        self.eod = end_of_turn_id(tokenizer)
        ends = {self.eod, tokenizer.eos_token_id, *_recorded_ends(source)}
        self.generation_config = {"eos_token_id": [end for end in ends if end is not None]}

    @property
    def ends(self) -> frozenset[int]:
        """The ids that end an answer."""
        return frozenset({self.eod, *self.generation_config["eos_token_id"]})

    def tokenize(self, text: str) -> list[int]:
        return encode_texts(self._tokenizer.tokenizer, [text])[0]

    def detokenize(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)


def hugging_face_tokenizer(tokenizer: object) -> Tokenizer | None:
    """Return what an `EngineTokenizer` or one of Megatron's wraps, if that is Hugging Face's."""
    inner = wrapped_tokenizer(tokenizer)
    return inner if hasattr(inner, "apply_chat_template") else None


def _recorded_ends(source: ModelSource) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        if source.hf_folder and (file := source.hf_folder / name).is_file():
            ends = json.loads(file.read_bytes()).get("eos_token_id")
            if ends is not None:
                return ends if isinstance(ends, list) else [ends]
    return []
