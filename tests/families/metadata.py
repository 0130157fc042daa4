"""A variant's GGUF metadata, as llama.cpp's converter derives it from the configuration."""

import math

import numpy as np

from tests.families.variants import architecture, head_size, layer_config

_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}


def convert_config(config):
    """Returns the keys, without their family's prefix, and the tensors of RoPE's scaling."""
    family = architecture(config)
    keys, tensors = _convert_rope(config)
    keys |= {key: config[setting] for setting, key in _KEYS.items() if setting in config}
    keys["attention.key_length"] = keys["attention.value_length"] = config.get("head_dim")
    keys["block_count"] += config.get("mtp_num_hidden_layers", 0)
    layers = [layer_config(config, index) for index in range(keys["block_count"])]
    if family == "phi3":
        keys["attention.sliding_window"] = config.get("sliding_window", 0)
    elif family == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    elif family.startswith("qwen3vl"):
        keys["n_deepstack_layers"] = 1
    elif family.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [each["kind"] == "linear_attention" for each in layers]
        keys["full_attention_interval"] = config.get("full_attention_interval", 4)
    elif family == "gemma4":
        keys |= _gemma4_keys(config, layers)
    return keys, tensors


def _gemma4_keys(config, layers):
    windowed = [layer["kind"] == "sliding_attention" for layer in layers]
    keys = {
        "attention.sliding_window_pattern": windowed,
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys[key], keys[f"{key}_swa"] = config["global_head_dim"], config["head_dim"]
    if "num_global_key_value_heads" in config:
        keys["attention.head_count_kv"] = [layer["num_key_value_heads"] for layer in layers]
    if config.get("use_double_wide_mlp"):
        keys["feed_forward_length"] = [layer["intermediate_size"] for layer in layers]
    return keys


def _convert_rope(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    kind, original = rope["rope_type"], rope.get("original_max_position_embeddings")
    size = int(head_size(config) * rope.get("partial_rotary_factor", 1))
    keys, tensors = {"rope.dimension_count": size, "rope.freq_base": rope["rope_theta"]}, {}
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if kind in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = kind, rope["factor"]
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.yarn_attn_factor"] = rope.get("attn_factor")
        keys["rope.scaling.yarn_truncate"] = rope.get("truncate")
    elif kind == "proportional":
        pairs = config["global_head_dim"] // 2
        rotated = np.arange(pairs) < pairs * rope["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(rotated, 1, 1e30)
    elif kind == "longrope":
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(rope["factor"], original))
        for reach in ("long", "short"):
            tensors[f"rope_factors_{reach}.weight"] = np.array(rope[f"{reach}_factor"])
    elif kind == "llama3":
        turns = original / (2 * math.pi) * rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        tensors["rope_freqs.weight"] = 1 / (kept + (1 - kept) / rope["factor"])
    return keys, tensors
