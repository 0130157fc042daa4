"""Writes tiny random Llama models, which load and run in milliseconds."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "l l", "he ll", "hell o", "Ġ w", "o r"]
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_NEVER_QUANTIZED = (".bias", "ffn_gate_inp", "ssm_conv1d")  # llama.cpp keeps these as F32


def _byte_tokens():
    """GPT-2's spelling of each byte: itself if it is visible, or else a letter from U+0100 on."""
    stand_ins = iter(range(256, 512))
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    return [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]


# A byte's id is its value. The merged tokens follow, and the control tokens come last.
TOKENS = _byte_tokens() + [merge.replace(" ", "") for merge in MERGES] + CONTROLS
END_OF_TEXT, IM_START, IM_END = (TOKENS.index(token) for token in CONTROLS)


def write_tiny_model(
    path,
    *,
    type=GGMLQuantizationType.F16,
    width=64,
    ffn=160,
    layers=2,
    heads=4,
    kv_heads=2,
    head_size=None,
    context=512,
    tied=False,
    seed=0,
    padding_rows=0,
    metadata=None,
    tensors=None,
):
    """Writes a model whose logits have a standard deviation near 2, and returns `path`.

    Matrices have the given type, and vectors are F32. `padding_rows` makes the embeddings longer
    than the vocabulary. `metadata` (key to value) and `tensors` (name to float array) add entries
    or replace them; None removes one.
    """
    head_size = head_size or width // heads
    rng = np.random.default_rng(seed)

    def matrix(rows, columns, gain=1.0):
        return rng.normal(0, gain / columns**0.5, (rows, columns))

    vocabulary_rows = len(TOKENS) + padding_rows
    weights = {"token_embd.weight": matrix(vocabulary_rows, width, gain=2.0)}
    for layer in range(layers):
        for name, rows, columns in [
            ("attn_q", heads * head_size, width),
            ("attn_k", kv_heads * head_size, width),
            ("attn_v", kv_heads * head_size, width),
            ("attn_output", width, heads * head_size),
            ("ffn_gate", ffn, width),
            ("ffn_up", ffn, width),
            ("ffn_down", width, ffn),
        ]:
            weights[f"blk.{layer}.{name}.weight"] = matrix(rows, columns)
        for name in ("attn_norm", "ffn_norm"):
            weights[f"blk.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, width)
    weights["output_norm.weight"] = rng.uniform(0.5, 1.5, width)
    if not tied:
        weights["output.weight"] = matrix(vocabulary_rows, width, gain=2.0)

    keys = {
        "general.architecture": "llama",
        "general.name": "tiny",
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.feed_forward_length": ffn,
        "llama.block_count": layers,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.key_length": head_size,
        "llama.attention.value_length": head_size,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.dimension_count": head_size,
        "llama.rope.freq_base": 10000.0,
        "llama.vocab_size": vocabulary_rows,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [
            int(TokenType.CONTROL if token in CONTROLS else TokenType.NORMAL) for token in TOKENS
        ],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": END_OF_TEXT,
        "tokenizer.ggml.eos_token_id": IM_END,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }
    return write_gguf(path, keys | (metadata or {}), weights | (tensors or {}), type)


def write_gguf(path, keys, weights, matrix_type):
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    if alignment := keys.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if type(value) is int and value >= 0:  # llama.cpp wants counts and ids unsigned
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in weights.items():
        if values is not None:
            is_matrix = values.ndim > 1 and not any(part in name for part in _NEVER_QUANTIZED)
            kind = matrix_type if is_matrix else GGMLQuantizationType.F32
            writer.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
