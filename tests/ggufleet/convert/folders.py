"""Writes and edits tiny Hugging Face model folders."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from tests.tiny import CHATML, CONTROLS, IM_END, MERGES, TOKENS

CONFIG = {
    "model_type": "llama",
    "vocab_size": len(TOKENS) + 9,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": IM_END,
}
SHAPES = {
    "model.embed_tokens.weight": (CONFIG["vocab_size"], 64),
    "model.layers.0.input_layernorm.weight": (64,),
    "model.layers.0.self_attn.q_proj.weight": (64, 64),
    "model.layers.0.self_attn.k_proj.weight": (32, 64),
    "model.layers.0.self_attn.v_proj.weight": (32, 64),
    "model.layers.0.self_attn.o_proj.weight": (64, 64),
    "model.layers.0.post_attention_layernorm.weight": (64,),
    "model.layers.0.mlp.gate_proj.weight": (96, 64),
    "model.layers.0.mlp.up_proj.weight": (96, 64),
    "model.layers.0.mlp.down_proj.weight": (64, 96),
    "model.norm.weight": (64,),
    "lm_head.weight": (CONFIG["vocab_size"], 64),
}


def edit_json(path, **changes):
    values = json.loads(path.read_text("utf-8")) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def write_tokenizer(folder):
    vocabulary = {token: index for index, token in enumerate(TOKENS) if token not in CONTROLS}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split()) for merge in MERGES]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([AddedToken(token) for token in CONTROLS])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=CHATML)


def write_weights(folder, changes=None):
    """`changes` adds tensors or replaces them; None removes one."""
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    kept = {name: t for name, t in (tensors | (changes or {})).items() if t is not None}
    save_file(kept, folder / "model.safetensors")
    return kept


def write_folder(folder):
    folder.mkdir()
    edit_json(folder / "config.json", **CONFIG)
    write_tokenizer(folder)
    write_weights(folder)
    return folder
