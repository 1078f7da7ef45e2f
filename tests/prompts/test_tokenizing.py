"""A tokenizer gives the same ids and text, whatever else is installed or its config asks for."""

import base64
import json

from nla_megatron.data.oracle import oracle_sidecar
from nla_megatron.prompts.markers import check_tokenizer, complete_sidecar
from nla_megatron.prompts.tokenizing import encode_chat, load_tokenizer
from tests.launch import python
from tests.other_versions import environment_with
from tests.tiny import save_tiny_model, tiny_tokenizer

CHAT = [{"role": "user", "content": "Hello, ω"}]
BESIDE_MISTRAL_COMMON = f"""
import sys, transformers
from nla_megatron.prompts.tokenizing import encode_chat, end_of_turn_id, load_tokenizer

assert transformers.utils.is_mistral_common_available()
tokenizer = load_tokenizer(sys.argv[1])
print([*encode_chat(tokenizer, {CHAT}), end_of_turn_id(tokenizer)])
"""


def test_a_config_that_cleans_up_spaces_changes_no_text_and_keeps_the_oracles_marker(tmp_path):
    (saved := tiny_tokenizer()).add_tokens([" ?"])
    saved.clean_up_tokenization_spaces = True
    saved.save_pretrained(save_tiny_model(tmp_path))
    tokenizer, text = load_tokenizer(tmp_path), "it 's so , no ? ."
    assert tokenizer.decode(tokenizer.encode(text)) == text
    sidecar = complete_sidecar(tokenizer, oracle_sidecar(2))
    check_tokenizer(tokenizer, sidecar)
    assert sidecar.marker.token_id == 259


def test_a_mistral_folder_with_tekken_gives_the_same_ids_beside_mistral_common(tmp_path):
    ids = encode_chat(load_tokenizer(save_tiny_model(tmp_path, "mistral")), CHAT)
    pieces = (base64.b64encode(bytes([byte])).decode() for byte in range(256))
    vocab = [{"rank": n, "token_bytes": text, "token_str": None} for n, text in enumerate(pieces)]
    config = {"pattern": r"\S+|\s+", "num_vocab_tokens": 256, "default_vocab_size": 356}
    config |= {"default_num_special_tokens": 100, "version": "v3"}
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    env = environment_with("mistral-common")
    done = python("-c", BESIDE_MISTRAL_COMMON, tmp_path, cold=True, env=env)
    assert json.loads(done.stdout) == [*ids, 1]
