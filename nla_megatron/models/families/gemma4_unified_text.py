"""The Gemma 4 that has no vision or audio tower. Its text model is a dense Gemma 4."""

from dataclasses import replace

from nla_megatron.models.families import gemma4_text

FAMILY = replace(gemma4_text.FAMILY, multimodal={"gemma4_unified": "Gemma4UnifiedForCausalLM"})
