"""The sizes, metadata and tensors of real models, from which `synthetic` writes its files."""

from collections.abc import Iterator
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as T

WEIGHT_STD = 0.02
LOGIT_STD = 5.0  # Next-token distributions are peaked, so that top-p keeps few tokens.
EMBEDDING_GAIN = 50  # Embeddings outweigh the blocks, so tokens spread evenly over the experts.
DELTA_K_HEADS, DELTA_HEAD_SIZE, CONV_KERNEL = 16, 128, 4
GEMMA4_GLOBAL_HEAD_SIZE = 512
BERT_POSITIONS, BERT_SEGMENTS = 512, 2


class Shape(NamedTuple):
    family: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    ffn: int
    """The width of the dense feed-forward block, or of the shared expert."""
    tied: bool = False
    experts: int = 0
    expert_ffn: int = 0
    experts_used: int = 8
    delta_heads: int = 0
    """Gated DeltaNet's V heads."""
    global_kv_heads: int = 0
    """The KV heads of Gemma 4's layers that have no window."""
    mtp: bool = False
    """Whether a multi-token prediction block follows the layers."""
    pooling: gguf.PoolingType | None = None


SHAPES = {
    "1b": Shape("llama", 16, 2048, 32, 8, 64, 128256, 8192, tied=True),  # Llama-3.2-1B
    "3b": Shape("llama", 28, 3072, 24, 8, 128, 128256, 8192, tied=True),  # Llama-3.2-3B
    "8b": Shape("llama", 32, 4096, 32, 8, 128, 128256, 14336),  # Llama-3.1-8B
    "qwen3-32b": Shape("qwen3", 64, 5120, 64, 8, 128, 151936, 25600),
    "qwen3moe-30b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 151936, 0, False, 128, 768),
    "qwen35-1b": Shape("qwen35", 24, 1024, 8, 2, 256, 248320, 3584, delta_heads=16),  # for CPUs
    "qwen35-27b": Shape("qwen35", 64, 5120, 24, 4, 256, 248320, 17408, delta_heads=48),
    "qwen35moe-35b": Shape("qwen35moe", 40, 2048, 16, 2, 256, 248320, 512, False, 256, 512, 8, 32),
    "gemma3-12b": Shape("gemma3", 48, 3840, 16, 8, 256, 262144, 15360, tied=True),
    "gemma4-26b": Shape("gemma4", 30, 2816, 16, 8, 256, 262144, 2112, True, 128, 704, 8, 0, 2),
    "gemma4-31b": Shape("gemma4", 60, 5376, 32, 16, 256, 262144, 21504, True, global_kv_heads=4),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 201088, 0, False, 32, 2880, 4),
}
POOLING_SHAPES = {
    "bert-large": Shape("bert", 24, 1024, 16, 16, 64, 30522, 4096, pooling=gguf.PoolingType.CLS),
    "qwen3-embedding-0.6b": Shape(
        "qwen3", 28, 1024, 16, 8, 128, 151669, 3072, tied=True, pooling=gguf.PoolingType.LAST
    ),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In NumPy's order, with the input last."""
    type: T = T.F32
    mean: float = 0.0
    std: float = WEIGHT_STD


class Types(NamedTuple):
    """The weight types of one layer's matrices."""

    base: T
    values: T
    down: T
    experts: T
    experts_down: T


MIXES = {
    "F16": T.F16,
    "Q8_0": T.Q8_0,
    "Q4_0": T.Q4_0,
    "Q4_K_M": T.Q4_K,
    "IQ3_S": T.IQ3_S,
    "MXFP4": T.Q8_0,  # Only the experts are MXFP4.
}
_NARROW_ROW_TYPES = {T.Q4_K: T.Q5_0, T.Q6_K: T.Q8_0, T.IQ3_S: T.IQ4_NL}
"""llama-quantize falls back to these where a row is no multiple of 256."""


def tensors(shape: Shape, mix: str) -> list[Tensor]:
    """Every tensor, with the types that llama-quantize would give them."""
    return [
        t._replace(type=_NARROW_ROW_TYPES.get(t.type, t.type)) if t.shape[-1] % 256 else t
        for t in (_bert if shape.family == "bert" else _model)(shape, mix)
    ]


def _model(s: Shape, mix: str) -> Iterator[Tensor]:
    head = T.Q6_K if mix in ("Q4_0", "Q4_K_M", "IQ3_S") else MIXES[mix]
    if s.tied:
        yield Tensor("token_embd.weight", (s.vocab, s.width), head)
    else:
        std = WEIGHT_STD * (1 if s.family == "llama" else EMBEDDING_GAIN)
        yield Tensor("token_embd.weight", (s.vocab, s.width), MIXES[mix], std=std)
        yield Tensor("output.weight", (s.vocab, s.width), head)
    for layer in range(s.layers):
        types = _layer_types(s, mix, layer)
        delta = s.delta_heads and (layer + 1) % 4
        mixer = _delta_net(s, types) if delta else _attention(s, types, layer)
        for tensor in (*_norms(s), *mixer, *_feed_forward(s, types)):
            yield tensor._replace(name=f"blk.{layer}.{tensor.name}")
    output_gain = LOGIT_STD / (WEIGHT_STD * s.width**0.5)
    yield _norm("output_norm", s.width, output_gain)
    if s.mtp:
        for tensor in _mtp_block(s, _layer_types(s, mix, s.layers), output_gain):
            yield tensor._replace(name=f"blk.{s.layers}.{tensor.name}")
    if s.family == "gemma4":
        yield Tensor("rope_freqs.weight", (GEMMA4_GLOBAL_HEAD_SIZE // 2,), mean=1, std=0)


def _bert(s: Shape, mix: str) -> Iterator[Tensor]:
    yield Tensor("token_embd.weight", (s.vocab, s.width), MIXES[mix])
    yield Tensor("position_embd.weight", (BERT_POSITIONS, s.width))
    yield Tensor("token_types.weight", (BERT_SEGMENTS, s.width))
    biased = [_norm("token_embd_norm", s.width)]
    sizes = {f"attn_{part}": (s.width, s.width) for part in ("q", "k", "v", "output")}
    sizes |= {"ffn_up": (s.ffn, s.width), "ffn_down": (s.width, s.ffn)}
    for i in range(s.layers):
        biased += [Tensor(f"blk.{i}.{n}.weight", size, MIXES[mix]) for n, size in sizes.items()]
        biased += [_norm(f"blk.{i}.{part}_output_norm", s.width) for part in ("attn", "layer")]
    yield from biased
    yield from (Tensor(t.name.replace("weight", "bias"), t.shape[:1]) for t in biased)


def _mtp_block(s: Shape, types: Types, output_gain: float) -> Iterator[Tensor]:
    yield from (*_norms(s), *_attention(s, types, s.layers), *_feed_forward(s, types))
    yield Tensor("nextn.eh_proj.weight", (s.width, 2 * s.width), types.base)
    yield _norm("nextn.enorm", s.width)
    yield _norm("nextn.hnorm", s.width)
    yield _norm("nextn.shared_head_norm", s.width, output_gain)


def _layer_types(s: Shape, mix: str, layer: int) -> Types:
    base, n = MIXES[mix], s.layers
    more_bits = layer < n // 8 or layer >= 7 * n // 8 or (layer - n // 8) % 3 == 2
    wide = T.Q6_K if mix == "Q4_K_M" and more_bits else base
    values = T.Q4_K if mix == "IQ3_S" and s.heads >= 4 * s.kv_heads else wide
    experts = (T.MXFP4, T.MXFP4) if mix == "MXFP4" else (base, wide)
    return Types(base, values, wide, *experts)


def _norm(name: str, size: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (size,), mean=gain)


def _norms(s: Shape) -> Iterator[Tensor]:
    second = "post_attention_norm" if s.delta_heads or s.family == "gpt-oss" else "ffn_norm"
    names = ["attn_norm", second]
    if s.family.startswith("gemma"):
        names += ["post_attention_norm", "post_ffw_norm"]
    if s.family == "gemma4" and s.experts:
        names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
    return (_norm(name, s.width, 1.0 if s.family == "llama" else 0.25) for name in names)


def _is_gemma4_global(s: Shape, layer: int) -> bool:
    return s.family == "gemma4" and (layer + 1) % 6 == 0


def _attention(s: Shape, types: Types, layer: int) -> Iterator[Tensor]:
    keys_are_values = _is_gemma4_global(s, layer)
    size, kv_heads = s.head_size, s.kv_heads
    if keys_are_values:
        size, kv_heads = GEMMA4_GLOBAL_HEAD_SIZE, s.global_kv_heads
    queries, keys = s.heads * size, kv_heads * size
    yield Tensor("attn_q.weight", (queries * (2 if s.delta_heads else 1), s.width), types.base)
    yield Tensor("attn_k.weight", (keys, s.width), types.base)
    if not keys_are_values:
        yield Tensor("attn_v.weight", (keys, s.width), types.values)
    yield Tensor("attn_output.weight", (s.width, queries), types.base)
    if s.family == "gpt-oss":
        for name, rows in {"q": queries, "k": keys, "v": keys, "output": s.width}.items():
            yield Tensor(f"attn_{name}.bias", (rows,))
        yield Tensor("attn_sinks.weight", (s.heads,), std=1)
    elif s.family != "llama":
        # Gemma 4 does not scale its attention logits, so its norms must.
        yield _norm("attn_q_norm", size, size**-0.5 if s.family == "gemma4" else 1.0)
        yield _norm("attn_k_norm", size)


def _delta_net(s: Shape, types: Types) -> Iterator[Tensor]:
    values = s.delta_heads * DELTA_HEAD_SIZE
    channels = 2 * DELTA_K_HEADS * DELTA_HEAD_SIZE + values
    yield Tensor("attn_qkv.weight", (channels, s.width), types.values)
    yield Tensor("attn_gate.weight", (values, s.width), types.base)
    yield Tensor("ssm_conv1d.weight", (channels, CONV_KERNEL), std=0.3)
    yield Tensor("ssm_dt.bias", (s.delta_heads,), mean=-2, std=0.5)
    yield Tensor("ssm_a", (s.delta_heads,), mean=-1, std=0.1)
    yield Tensor("ssm_alpha.weight", (s.delta_heads, s.width), types.base)
    yield Tensor("ssm_beta.weight", (s.delta_heads, s.width), types.base)
    yield _norm("ssm_norm", DELTA_HEAD_SIZE, 0.1)
    yield Tensor("ssm_out.weight", (s.width, values), types.base)


def _feed_forward(s: Shape, types: Types) -> Iterator[Tensor]:
    shared = s.family == "qwen35moe"
    if s.experts:
        yield from _experts(s, types)
    if shared:
        yield Tensor("ffn_gate_inp_shexp.weight", (s.width,))
    if s.ffn:
        suffix = "_shexp" if shared else ""
        yield Tensor(f"ffn_gate{suffix}.weight", (s.ffn, s.width), types.base)
        yield Tensor(f"ffn_up{suffix}.weight", (s.ffn, s.width), types.base)
        yield Tensor(f"ffn_down{suffix}.weight", (s.width, s.ffn), types.down)
    if s.family == "gemma4":
        yield Tensor("layer_output_scale.weight", (1,), mean=1)


def _experts(s: Shape, types: Types) -> Iterator[Tensor]:
    count, inner = s.experts, s.expert_ffn
    yield Tensor("ffn_gate_inp.weight", (count, s.width))
    if s.family == "gemma4":
        yield Tensor("ffn_gate_inp.scale", (s.width,), mean=s.width**0.5)
        yield Tensor("ffn_down_exps.scale", (count,), mean=1)
        yield Tensor("ffn_gate_up_exps.weight", (count, 2 * inner, s.width), types.experts)
    else:
        yield Tensor("ffn_gate_exps.weight", (count, inner, s.width), types.experts)
        yield Tensor("ffn_up_exps.weight", (count, inner, s.width), types.experts)
    yield Tensor("ffn_down_exps.weight", (count, s.width, inner), types.experts_down)
    if s.family == "gpt-oss":
        yield Tensor("ffn_gate_inp.bias", (count,))
        for name, rows in {"gate": inner, "up": inner, "down": s.width}.items():
            yield Tensor(f"ffn_{name}_exps.bias", (count, rows))


def add_metadata(writer: gguf.GGUFWriter, s: Shape) -> None:
    """Write the hyperparameters of the shape's family."""
    writer.add_context_length(BERT_POSITIONS if s.family == "bert" else 131072)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.ffn or s.expert_ffn * s.experts_used)
    writer.add_block_count(s.layers + s.mtp)
    if s.mtp:
        writer.add_nextn_predict_layers(1)
    writer.add_head_count(s.heads)
    writer.add_vocab_size(s.vocab)
    if s.pooling:
        writer.add_pooling_type(s.pooling)
    if s.family == "bert":
        writer.add_layer_norm_eps(1e-12)
        writer.add_causal_attention(False)
        writer.add_token_type_count(BERT_SEGMENTS)
        return
    writer.add_layer_norm_rms_eps(1e-5 if s.family in ("llama", "gpt-oss") else 1e-6)
    bases = {"llama": 5e5, "gpt-oss": 1.5e5, "qwen35": 1e7, "qwen35moe": 1e7}
    writer.add_rope_freq_base(bases.get(s.family, 1e6))
    if s.family == "gemma4":
        _add_gemma4_attention(writer, s)
    else:
        writer.add_head_count_kv(s.kv_heads)
        writer.add_key_length(s.head_size)
        writer.add_value_length(s.head_size)
        writer.add_rope_dimension_count(64 if s.delta_heads else s.head_size)
    if s.family.startswith("gemma"):
        writer.add_sliding_window(1024)
    if s.family == "gpt-oss":
        writer.add_sliding_window(128)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32)
        writer.add_rope_scaling_orig_ctx_len(4096)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.experts_used)
        writer.add_expert_feed_forward_length(s.expert_ffn)
    if s.family == "qwen35moe":
        writer.add_expert_shared_feed_forward_length(s.ffn)
    if s.delta_heads:
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(4)
        writer.add_ssm_conv_kernel(CONV_KERNEL)
        writer.add_ssm_state_size(DELTA_HEAD_SIZE)
        writer.add_ssm_group_count(DELTA_K_HEADS)
        writer.add_ssm_time_step_rank(s.delta_heads)
        writer.add_ssm_inner_size(s.delta_heads * DELTA_HEAD_SIZE)


def _add_gemma4_attention(writer: gguf.GGUFWriter, s: Shape) -> None:
    windowed = [not _is_gemma4_global(s, layer) for layer in range(s.layers)]
    writer.add_sliding_window_pattern(windowed)
    writer.add_head_count_kv([s.kv_heads if each else s.global_kv_heads for each in windowed])
    for suffix, size in {"": GEMMA4_GLOBAL_HEAD_SIZE, "_swa": s.head_size}.items():
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            writer.add_uint32(f"gemma4.{key}{suffix}", size)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    writer.add_shared_kv_layers(0)
    writer.add_embedding_length_per_layer_input(0)
    writer.add_final_logit_softcapping(30)
