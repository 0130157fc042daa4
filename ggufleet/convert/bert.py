"""Maps a BERT's or an XLM-R's Hugging Face configuration and tensors to GGUF's keys and names."""

import re
from collections.abc import Iterator

import numpy as np
from gguf import GGUFWriter, PoolingType

from ggufleet.convert.checkpoint import Checkpoint
from ggufleet.convert.llama import MAX_VOCABULARY, Part, Weight
from ggufleet.convert.pooling import read_pooling
from ggufleet.convert.settings import Settings, unsupported

_PREFIX = re.compile(r"^(bert|roberta)\.")  # which a model with a head puts before its own names
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_TRAINING_HEADS = "cls.", "lm_head.", "pooler."


class Bert:
    """A config.json. Raises ModelError for whatever its GGUF file would compute differently."""

    architecture = "bert"
    _head = "pooler.dense", "classifier"

    def __init__(self, config: Settings) -> None:
        for key, only in (("hidden_act", "gelu"), ("position_embedding_type", "absolute")):
            if config.get(key, only) != only:
                raise config.refusal(key, repr(only))
        for key in ("is_decoder", "auto_map", "quantization_config"):
            if config.get(key):
                raise config.refusal(key, "absent")
        self._folder = config.path.parent
        self.vocabulary_size = config.count("vocab_size")
        self._positions = config.count("max_position_embeddings", 512)
        self._first_position = self._read_first_position(config)
        self._segments = config.count("type_vocab_size", 2)
        self._layers = config.count("num_hidden_layers")
        self._width = config.count("hidden_size")
        self._ffn_width = config.count("intermediate_size")
        self._heads = config.count("num_attention_heads")
        self._epsilon = config.number("layer_norm_eps", 1e-12)
        if self.vocabulary_size > MAX_VOCABULARY:
            raise config.refusal("vocab_size", f"at most {MAX_VOCABULARY}")
        if self._width % self._heads:
            raise config.refusal("num_attention_heads", "a divisor of 'hidden_size'")
        self._pooling = read_pooling(config)

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self._positions - self._first_position)
        writer.add_block_count(self._layers)
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self._ffn_width)
        writer.add_head_count(self._heads)
        writer.add_layer_norm_eps(self._epsilon)
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        writer.add_token_type_count(self._segments)

    def weights(self, checkpoint: Checkpoint) -> list[Weight]:
        """Raises ModelError if the checkpoint has more, fewer or other tensors than it should."""
        unused = {_plain_name(name): values for name, values in checkpoint.items()}
        weights = []
        for source, name, shape in self._tensors():
            found = unused[source].shape if source in unused else "missing"
            if found != shape:
                cause = f"tensor {source!r} is {found}, and config.json calls for {shape}"
                raise unsupported(self._folder, cause)
            values = unused.pop(source)[self._first_position * name.startswith("position_") :]
            weights.append(Weight(name, values, np.arange(len(values))))
        if strays := [name for name in unused if not name.startswith(_TRAINING_HEADS)]:
            raise unsupported(self._folder, f"tensor {min(strays)!r} has no place in the model")
        return weights

    def _read_first_position(self, config: Settings) -> int:
        return 0

    def _tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each tensor's name in the checkpoint, its name in GGUF, and its shape."""
        for source, name, shape, has_bias in self._parts():
            yield f"{source}.weight", f"{name}.weight", shape
            if has_bias:
                yield f"{source}.bias", f"{name}.bias", shape[:1]

    def _parts(self) -> Iterator[Part]:
        width, ffn = self._width, self._ffn_width
        yield Part("embeddings.word_embeddings", "token_embd", (self.vocabulary_size, width))
        yield Part("embeddings.position_embeddings", "position_embd", (self._positions, width))
        yield Part("embeddings.token_type_embeddings", "token_types", (self._segments, width))
        yield Part("embeddings.LayerNorm", "token_embd_norm", (width,), has_bias=True)
        for i in range(self._layers):
            for source, name, shape in (
                ("attention.self.query", "attn_q", (width, width)),
                ("attention.self.key", "attn_k", (width, width)),
                ("attention.self.value", "attn_v", (width, width)),
                ("attention.output.dense", "attn_output", (width, width)),
                ("attention.output.LayerNorm", "attn_output_norm", (width,)),
                ("intermediate.dense", "ffn_up", (ffn, width)),
                ("output.dense", "ffn_down", (width, ffn)),
                ("output.LayerNorm", "layer_output_norm", (width,)),
            ):
                yield Part(f"encoder.layer.{i}.{source}", f"blk.{i}.{name}", shape, has_bias=True)
        if self._pooling == PoolingType.RANK:
            yield Part(self._head[0], "cls", (width, width), has_bias=True)
            yield Part(self._head[1], "cls.output", (1, width), has_bias=True)


class XlmRoberta(Bert):
    """A BERT that counts positions from just after its padding token's id."""

    _head = "classifier.dense", "classifier.out_proj"

    def _read_first_position(self, config: Settings) -> int:
        padding = config.get("pad_token_id", 1)
        if type(padding) is not int or not 0 <= padding < self._positions - 1:
            raise config.refusal("pad_token_id", "an id below 'max_position_embeddings'")
        return padding + 1


def _plain_name(name: str) -> str:
    module, _, part = _PREFIX.sub("", name).rpartition(".")
    return f"{module}.{_OLD_NAMES.get(part, part)}"
