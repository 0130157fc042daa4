"""Tiny random embedding and reranking models, as transformers holds them and as GGUF files.

The files follow llama.cpp's conventions, and writing one needs only gguf and numpy.
"""

import re
import string

import numpy as np
from gguf import GGMLQuantizationType, PoolingType, TokenType

from tests import tiny

FAMILIES = "bert", "xlm-roberta", "nomic-bert", "qwen3"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_LETTERS = string.ascii_lowercase + string.digits
WORD_PIECES = [*SPECIALS, *(f"▁{c}" for c in _LETTERS + string.punctuation), *_LETTERS]
RERANK_TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>"

_GGUF_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "input_layernorm": "attn_norm",
    "post_mlp_layernorm": "layer_output_norm",
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}


class TinyEncoder:
    """`weights` has transformers' names, less the prefix of a model with a head."""

    def __init__(
        self,
        family="bert",
        pooling="mean",
        *,
        width=64,
        heads=2,
        kv_heads=None,
        head_size=None,
        ffn=96,
        layers=2,
        context=512,
        seed=0,
    ):
        self.family, self.pooling, self.layers, self.context = family, pooling, layers, context
        self.width, self.heads, self.ffn = width, heads, ffn
        self.kv_heads, self.head_size = kv_heads or heads, head_size or width // heads
        self.tokens = tiny.TOKENS if family == "qwen3" else WORD_PIECES
        self.segments = 1 if family == "xlm-roberta" else 2
        rng = np.random.default_rng(seed)
        self.weights = {}
        for name, shape in self._modules().items():
            if len(shape) == 1:
                self.weights[f"{name}.weight"] = rng.uniform(0.5, 1.5, shape)
            else:
                std = 0.5 if "embed" in name else 1.3 / shape[1] ** 0.5
                self.weights[f"{name}.weight"] = rng.normal(0, std, shape)
            biased = len(shape) == 1 or not ("embed" in name or name.endswith("_proj"))
            if biased and family != "qwen3":
                self.weights[f"{name}.bias"] = rng.normal(0, 0.3, shape[0])
        self.weights = {name: values.astype(np.float32) for name, values in self.weights.items()}

    @property
    def config(self):
        """Its config.json."""
        config = {
            "model_type": self.family.replace("nomic-", "nomic_"),
            "vocab_size": len(self.tokens),
            "hidden_size": self.width,
            "intermediate_size": self.ffn,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context + 2 * (self.family == "xlm-roberta"),
        }
        if self.family == "qwen3":
            sizes = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size}
            return config | sizes | {"rope_theta": 1e6}
        return config | {"type_vocab_size": self.segments, "layer_norm_eps": 1e-12}

    def _modules(self):
        width, ffn, size, family = self.width, self.ffn, self.head_size, self.family
        if family == "qwen3":
            modules = {"embed_tokens": (len(self.tokens), width), "norm": (width,)}
        else:
            modules = {
                "embeddings.word_embeddings": (len(self.tokens), width),
                "embeddings.token_type_embeddings": (self.segments, width),
                "embeddings.LayerNorm": (width,),
            }
        if family in ("bert", "xlm-roberta"):
            unused = 2 * (family == "xlm-roberta")
            modules["embeddings.position_embeddings"] = self.context + unused, width
            prefix = "encoder.layer"
            layer = {f"attention.self.{part}": (width, width) for part in ("query", "key", "value")}
            layer |= {
                "attention.output.dense": (width, width),
                "attention.output.LayerNorm": (width,),
                "intermediate.dense": (ffn, width),
                "output.dense": (width, ffn),
                "output.LayerNorm": (width,),
            }
        else:
            prefix = "layers"
            layer = {
                "self_attn.q_proj": (self.heads * size, width),
                "self_attn.k_proj": (self.kv_heads * size, width),
                "self_attn.v_proj": (self.kv_heads * size, width),
                "self_attn.o_proj": (width, self.heads * size),
                "mlp.gate_proj": (ffn, width),
                "mlp.up_proj": (ffn, width),
                "mlp.down_proj": (width, ffn),
                "post_attention_layernorm": (width,),
                "input_layernorm" if family == "qwen3" else "post_mlp_layernorm": (width,),
            }
        if family == "qwen3":
            layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
        for index in range(self.layers):
            modules |= {f"{prefix}.{index}.{name}": shape for name, shape in layer.items()}
        if self.pooling == "rank" and family == "qwen3":
            modules["classifier"] = 2, width
        elif self.pooling == "rank":
            modules |= {"pooler.dense": (width, width), "classifier": (1, width)}
        return modules

    def write(self, path, type=GGMLQuantizationType.F16, keys=None, tensors=None):
        """`keys` (without their family's prefix) and `tensors` add or replace. None removes."""
        architecture = self.family.replace("xlm-roberta", "bert")
        metadata = {f"{architecture}.{k}": v for k, v in (self._settings() | (keys or {})).items()}
        metadata |= {"general.architecture": architecture, **self._vocabulary()}
        return tiny.write_gguf(path, metadata, self._tensors() | (tensors or {}), type)

    def _settings(self):
        settings = {
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn,
            "block_count": self.layers,
            "attention.head_count": self.heads,
            "pooling_type": int(PoolingType[self.pooling.upper()]),
        }
        if self.family == "qwen3":
            return settings | {
                "attention.head_count_kv": self.kv_heads,
                "attention.key_length": self.head_size,
                "attention.value_length": self.head_size,
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.freq_base": 1e6,
            }
        if self.pooling == "rank":
            del settings["pooling_type"]
        settings |= {"attention.layer_norm_epsilon": 1e-12, "attention.causal": False}
        return settings | ({"rope.freq_base": 1000.0} if self.family == "nomic-bert" else {})

    def _vocabulary(self):
        controls = tiny.CONTROLS + SPECIALS
        kinds = [TokenType.CONTROL if t in controls else TokenType.NORMAL for t in self.tokens]
        keys = {"tokens": self.tokens, "token_type": [int(kind) for kind in kinds]}
        if self.family == "qwen3":
            keys |= {"model": "gpt2", "pre": "qwen2", "merges": tiny.MERGES, "add_bos_token": False}
            keys |= {"eos_token_id": tiny.END_OF_TEXT, "add_eos_token": self.pooling != "rank"}
        else:
            keys |= {"model": "bert", "token_type_count": self.segments}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        if self.family == "qwen3" and self.pooling == "rank":
            metadata["tokenizer.chat_template.rerank"] = RERANK_TEMPLATE
        return metadata

    def _tensors(self):
        second_norm = "ffn_norm" if self.family == "qwen3" else "attn_output_norm"
        names, tensors = _GGUF_NAMES | {"post_attention_layernorm": second_norm}, {}
        for name, values in self.weights.items():
            index, module, part = re.fullmatch(r"(?:\D+\.(\d+)\.)?(.+)\.(\w+)", name).groups()
            tensors[f"{f'blk.{index}.' if index else ''}{names[module]}.{part}"] = values
        if self.family == "xlm-roberta":
            tensors["position_embd.weight"] = tensors["position_embd.weight"][2:]
        for index in range(self.layers * (self.family == "nomic-bert")):
            parts = [tensors.pop(f"blk.{index}.attn_{part}.weight") for part in "qkv"]
            tensors[f"blk.{index}.attn_qkv.weight"] = np.vstack(parts)
        return tensors


def write_encoder(path, family="bert", pooling="mean", **shape):
    """Writes an F16 model and returns `path`. `pooling` is mean, cls, last or rank."""
    return TinyEncoder(family, pooling, **shape).write(path)
