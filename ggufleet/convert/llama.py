"""Maps a Llama's Hugging Face configuration and tensors to GGUF's keys and names."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from ggufleet.convert.checkpoint import Checkpoint
from ggufleet.convert.settings import Settings, unsupported

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
MAX_VOCABULARY = 1 << 20


class Weight(NamedTuple):
    """A tensor under its name in GGUF, where its rows are `values[order]`."""

    name: str
    values: NDArray[Any]
    order: NDArray[np.int_]


class Part(NamedTuple):
    """A module that every layer has: its name in the checkpoint, and in GGUF."""

    source: str
    name: str
    shape: tuple[int, ...]
    has_bias: bool = False


class Llama:
    """A config.json. Raises ModelError for whatever its GGUF file would compute differently."""

    architecture = "llama"

    def __init__(self, config: Settings) -> None:
        _check_is_plain(config)
        self._folder = config.path.parent
        self.vocabulary_size = config.count("vocab_size")
        self._context = config.count("max_position_embeddings", 2048)
        self._layers = config.count("num_hidden_layers")
        self._width = config.count("hidden_size")
        self._ffn_width = config.count("intermediate_size")
        self._heads = config.count("num_attention_heads")
        self._kv_heads = config.count("num_key_value_heads", self._heads)
        self._head_size = config.count("head_dim", self._width // self._heads)
        self._epsilon = config.number("rms_norm_eps", 1e-6)
        self._tied = config.flag("tie_word_embeddings")
        self._attention_bias = config.flag("attention_bias")
        if config.flag("mlp_bias"):
            raise config.refusal("mlp_bias", "false")
        if self.vocabulary_size > MAX_VOCABULARY:
            raise config.refusal("vocab_size", f"at most {MAX_VOCABULARY}")
        if self._heads % self._kv_heads:
            raise config.refusal("num_key_value_heads", "a divisor of 'num_attention_heads'")
        if self._head_size % 2:
            raise unsupported(config.path, f"its heads have the odd size {self._head_size}")
        self._rope = _read_rope(config, self._head_size)

    def add_metadata(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_context_length(self._context)
        writer.add_block_count(self._layers)
        writer.add_embedding_length(self._width)
        writer.add_feed_forward_length(self._ffn_width)
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._kv_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(self._epsilon)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(self._rope.base)
        if self._rope.linear_factor is not None:
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope.linear_factor)

    def weights(self, checkpoint: Checkpoint) -> list[Weight]:
        """Raises ModelError if the checkpoint has more, fewer or other tensors than it should."""
        unused = {name for name in checkpoint if not name.endswith(".rotary_emb.inv_freq")}
        # transformers gives Q, K and V a bias only together with this one, so it is often zeros.
        unused -= {n for n in unused if n.endswith(".o_proj.bias") and not checkpoint[n].any()}
        weights = []
        for source, name, shape in self._tensors(checkpoint):
            found = checkpoint[source].shape if source in checkpoint else "missing"
            if found != shape:
                cause = f"tensor {source!r} is {found}, and config.json calls for {shape}"
                raise unsupported(self._folder, cause)
            unused.discard(source)
            order = np.arange(shape[0])
            if ".attn_q." in name or ".attn_k." in name:
                # transformers rotates a head's halves against each other, and GGUF adjacent pairs.
                order = order.reshape(-1, 2, self._head_size // 2).swapaxes(1, 2).ravel()
            weights.append(Weight(name, checkpoint[source], order))
        if unused := unused - {_HEAD}:  # which may be a copy of the embeddings
            raise unsupported(self._folder, f"tensor {min(unused)!r} has no place in the model")
        if (divisors := self._rope.divisors) is not None:
            weights.append(Weight("rope_freqs.weight", divisors, np.arange(len(divisors))))
        return weights

    def _tensors(self, checkpoint: Checkpoint) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each tensor's name in the checkpoint, its name in GGUF, and its shape."""
        width = self._width
        queries, keys = self._heads * self._head_size, self._kv_heads * self._head_size
        parts = [
            Part("input_layernorm", "attn_norm", (width,)),
            Part("self_attn.q_proj", "attn_q", (queries, width), self._attention_bias),
            Part("self_attn.k_proj", "attn_k", (keys, width), self._attention_bias),
            Part("self_attn.v_proj", "attn_v", (keys, width), self._attention_bias),
            Part("self_attn.o_proj", "attn_output", (width, queries)),
            Part("post_attention_layernorm", "ffn_norm", (width,)),
            *self._feed_forward(),
        ]
        # A tied model may keep its one table under either name, or under both.
        tables = [name for name in (_EMBEDDING, _HEAD) if name in checkpoint]
        embedding = tables[0] if self._tied and tables else _EMBEDDING
        yield embedding, "token_embd.weight", (self.vocabulary_size, width)
        for i in range(self._layers):
            for source, name, shape, has_bias in parts:
                yield f"model.layers.{i}.{source}.weight", f"blk.{i}.{name}.weight", shape
                if has_bias:
                    yield f"model.layers.{i}.{source}.bias", f"blk.{i}.{name}.bias", shape[:1]
        yield "model.norm.weight", "output_norm.weight", (width,)
        # Fine-tuning can untie the two and leave the flag set. transformers then keeps both.
        differ = len(tables) == 2 and not np.array_equal(checkpoint[_EMBEDDING], checkpoint[_HEAD])
        if differ or not self._tied:
            yield _HEAD, "output.weight", (self.vocabulary_size, width)

    def _feed_forward(self) -> list[Part]:
        return [
            Part("mlp.gate_proj", "ffn_gate", (self._ffn_width, self._width)),
            Part("mlp.up_proj", "ffn_up", (self._ffn_width, self._width)),
            Part("mlp.down_proj", "ffn_down", (self._width, self._ffn_width)),
        ]


class _Rope(NamedTuple):
    base: float
    linear_factor: float | None = None
    divisors: NDArray[np.float64] | None = None  # one for each frequency


def _check_is_plain(config: Settings) -> None:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refusal("hidden_act", "'silu'")
    for key in ("quantization_config", "rope_interleaved"):
        if config.get(key):
            raise config.refusal(key, "unset")
    if config.section("auto_map").get("AutoModelForCausalLM"):
        raise unsupported(config.path, "'auto_map' gives the model code of its own")
    if config.get("model_type") == "mistral":
        window = config.values.get("sliding_window", 4096)
        context = config.count("max_position_embeddings")
        if window is not None and config.count("sliding_window", window) < context:
            raise config.refusal("sliding_window", "null")


def _read_rope(config: Settings, head_size: int) -> _Rope:
    # transformers 5 moved rope_theta and the contents of rope_scaling into rope_parameters.
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope = Settings(config.path, config.values | section.values)
    if rope.number("partial_rotary_factor", 1.0) != 1.0:
        raise rope.refusal("partial_rotary_factor", "1")
    base = rope.number("rope_theta", 10000.0)
    kind = section.get("rope_type", section.get("type", "default"))
    if kind == "default":
        return _Rope(base)
    if kind == "linear":
        return _Rope(base, linear_factor=rope.number("factor"))
    if kind == "llama3":
        return _Rope(base, divisors=_llama3_divisors(rope, base, head_size))
    cause = f"its RoPE scaling is {kind!r}, and must be 'default', 'linear' or 'llama3'"
    raise unsupported(config.path, cause)


def _llama3_divisors(rope: Settings, base: float, head_size: int) -> NDArray[np.float64]:
    """Slow frequencies are divided by `factor`, fast ones kept, and those between blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refusal("high_freq_factor", "above 'low_freq_factor'")
    frequencies = base ** (np.arange(0, head_size, 2) / -head_size)
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * np.pi)
    kept: NDArray[np.float64] = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / rope.number("factor"))
