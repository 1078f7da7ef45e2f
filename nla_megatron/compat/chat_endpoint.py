"""The private helpers of Megatron's chat route, which ours calls so that it answers alike."""

from nla_megatron.compat.patching import find

_CHAT = (
    "megatron.core.inference.text_generation_server.dynamic_text_gen_server.endpoints"
    ".chat_completions"
)

ChatRequestOptions = find(f"{_CHAT}:_ChatRequestOptions")
eos_token_ids = find(f"{_CHAT}:_eos_token_ids")
has_previous_turn_tokens = find(f"{_CHAT}:_has_previous_turn_tokens")
last_assistant_message = find(f"{_CHAT}:_last_assistant_message")
replace_prefix_tokens = find(f"{_CHAT}:_replace_prefix_tokens")
replace_prefix_tokens_metadata = find(f"{_CHAT}:_replace_prefix_tokens_metadata")
sanitize_messages_for_template = find(f"{_CHAT}:_sanitize_messages_for_template")
sanitize_tools_for_template = find(f"{_CHAT}:_sanitize_tools_for_template")
streaming_chat_parsers = find(f"{_CHAT}:_streaming_chat_parsers")
apply_parsers = find(f"{_CHAT}:apply_parsers")
