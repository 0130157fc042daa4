"""A variant's GGUF tensors, laid out as llama.cpp's converter lays out transformers' weights."""

import numpy as np

from tests.families.variants import architecture, head_size
from tests.families.weights import random_weights

FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that some files have in place of several, with their parts in order."""


def convert_weights(config, fuse=(), weights=None):
    """Returns the values of each tensor, by name. `weights` stands in for `random_weights`."""
    family, tensors = architecture(config), {}
    for source, name, values in weights or random_weights(config):
        if (family == "gemma3" or family.startswith("qwen35")) and _has_offset(name):
            values = values + 1
        if family in ("llama", "granite", "granitemoe") and (
            "attn_q." in name or "attn_k." in name
        ):
            halves = values.reshape(-1, 2, head_size(config) // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if ".linear_attn." in source:
            values = _convert_delta_net(config, name, values)
        if family == "gpt-oss" and name.endswith("_exps.weight"):
            values = values.mT
        if "gate_up" in name and family != "gemma4":
            tensors |= _split_gate_and_up(name, values, interleaved=family == "gpt-oss")
        else:
            tensors[name] = values
    for index in range(config["num_hidden_layers"] + config.get("mtp_num_hidden_layers", 0)):
        for whole in fuse:
            _fuse(tensors, f"blk.{index}.", whole)
    return tensors


def _has_offset(name):
    return name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")


def _convert_delta_net(config, name, values):
    """Reorders V heads, so that head j pairs with K head `j % key_heads` and not `j // ratio`."""
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size = config["linear_value_head_dim"]
    head_order = np.arange(heads).reshape(key_heads, -1).T.ravel()
    order = (head_order[:, None] * size + np.arange(size)).ravel()
    qk_rows = 2 * key_heads * config["linear_key_head_dim"]
    qkv_order = np.concatenate([np.arange(qk_rows), qk_rows + order])
    match name.split(".")[2]:
        case "attn_qkv":
            return values[qkv_order]
        case "ssm_conv1d":
            return values[qkv_order, 0]
        case "attn_gate":
            return values[order]
        case "ssm_out":
            return values[:, order]
        case "ssm_a":
            return -np.exp(values[head_order])
        case "ssm_beta" | "ssm_alpha" | "ssm_dt":
            return values[head_order]
    return values


def _split_gate_and_up(name, values, interleaved):
    if interleaved:
        gate, up = values[:, 0::2], values[:, 1::2]
    else:
        gate, up = np.split(values, 2, axis=-2)
    return {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}


def _fuse(tensors, prefix, whole):
    for suffix in (".weight", ".bias"):
        parts = [prefix + part + suffix for part in FUSED[whole]]
        if all(part in tensors for part in parts):
            axis = 1 if whole.endswith("_exps") else 0
            fused = np.concatenate([tensors.pop(part) for part in parts], axis)
            tensors[prefix + whole + suffix] = fused
