"""Fields that would change an answer in ways that this server cannot."""

import json
from collections.abc import Mapping
from typing import Any

from nla_megatron.errors import InputError

NEUTRAL_VALUES: dict[str, list[Any]] = {
    # OpenAI's
    "audio": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "reasoning_effort": ["medium"],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Other servers'
    "add_generation_prompt": [True],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "continue_final_message": [False],
    "grammar": [],
    "guided_choice": [],
    "guided_grammar": [],
    "guided_json": [],
    "guided_regex": [],
    "json_schema": [],
    "length_penalty": [1],
    "min_p": [0],
    "min_tokens": [0],
    "prompt_logprobs": [],
    "regex": [],
    "repetition_penalty": [1],
    "skip_special_tokens": [True],
    "structured_outputs": [],
    "truncate_prompt_tokens": [],
    "typical_p": [1],
    "use_beam_search": [False],
}
"""Each field's values, besides null, that ask for nothing."""


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    for field in sorted(values.keys() & NEUTRAL_VALUES.keys()):
        neutral = NEUTRAL_VALUES[field]
        if values[field] is not None and values[field] not in neutral:
            other = f", or send {json.dumps(neutral[0])}" if neutral else ""
            raise InputError(f"{field} is not supported. Leave it out{other}.")
