"""Cached decoding for encoder-decoder models. Importing this package imports no Megatron."""

from nla_megatron.serving.encoder_decoder.generator import EncoderDecoderGenerator

__all__ = ["EncoderDecoderGenerator"]
