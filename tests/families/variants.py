"""Tiny models of every family, each as the transformers configuration that would publish it."""

import numpy as np

from tests.tiny import TOKENS

LENGTH = 300
"""A sequence this long passes every variant's sliding window and original context."""

_SHAPE = {
    "vocab_size": len(TOKENS),
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def _variant(model_type, rope_type="default", theta=10000.0, rope=None, **settings):
    rope = {"rope_type": rope_type, "rope_theta": theta, **(rope or {})}
    return {"model_type": model_type, **_SHAPE, "rope_parameters": rope, **settings}


def _longrope(pairs, rope=None, **settings):
    original = {"original_max_position_embeddings": 256}  # the least context that llama.cpp uses
    factors = {
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.geomspace(1.1, 8, pairs).tolist(),
    }
    rope = {"factor": 4.0, **original, **factors, **(rope or {})}
    return _variant("phi3", "longrope", rope=rope, **original, **settings)


def _gemma3(layers, **settings):
    ropes = {
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    return _variant(
        "gemma3_text",
        num_hidden_layers=layers,
        head_dim=64,
        sliding_window=40,
        rms_norm_eps=1e-6,
        tie_word_embeddings=True,
        rope_parameters=ropes,
        **settings,
    )


def _granite(model_type, **settings):
    return _variant(
        model_type,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        attention_multiplier=0.125,
        logits_scaling=8.0,
        tie_word_embeddings=True,
        **settings,
    )


def _qwen3_vl(model_type, **settings):
    rope = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    return _variant(model_type, theta=5e6, rope=rope, head_dim=64, **settings)


def _qwen35(model_type, **settings):
    return _variant(
        model_type,
        theta=1e7,
        rope={"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
        num_hidden_layers=4,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        head_dim=64,
        rms_norm_eps=1e-6,
        # With as many V heads as K heads, or one K head, a wrong pairing of them would not show.
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        linear_conv_kernel_dim=4,
        **settings,
    )


def _gemma4(kinds, **settings):
    """`kinds` has a letter for each layer: w if it is windowed, g if it is global."""
    ropes = {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    defaults = {
        "num_hidden_layers": len(kinds),
        "layer_types": [{"w": "sliding_attention", "g": "full_attention"}[kind] for kind in kinds],
        "head_dim": 64,
        "global_head_dim": 128,
        "sliding_window": 40,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "rope_parameters": ropes,
        "final_logit_softcapping": 10.0,  # low enough to show
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
    }
    return _variant("gemma4_text", **defaults | settings)


_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 96}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}

VARIANTS = {
    "llama-2": _variant("llama", num_key_value_heads=4),
    "llama-2-linear": _variant("llama", "linear", rope={"factor": 4.0}),
    "llama-3.1": _variant("llama", "llama3", 5e5, _LLAMA3),  # and its R1 distills
    "llama-3.2": _variant("llama", "llama3", 5e5, _LLAMA3, tie_word_embeddings=True),
    "llama-biased": _variant("llama", attention_bias=True),  # a Qwen2 recast as a Llama
    "mistral-window": _variant("mistral", sliding_window=40),
    "mistral-nemo": _variant("mistral", theta=1e6, head_dim=64, sliding_window=None),
    "qwen2": _variant("qwen2", theta=1e6, rms_norm_eps=1e-6),  # and 2.5, and its R1 distills
    "qwen2.5-yarn": _variant("qwen2", "yarn", 1e6, _YARN, tie_word_embeddings=True),
    "qwen3": _variant("qwen3", theta=1e6, head_dim=64, rms_norm_eps=0.05),  # large enough to show
    # DeepSeek's attn_factor multiplies YaRN's own, and cancels it.
    "r1-qwen3": _variant("qwen3", "yarn", 1e6, _YARN | {"attn_factor": 0.87824886}, head_dim=64),
    "phi-3-window": _variant("phi3", num_key_value_heads=4, sliding_window=47),
    "phi-3.5": _longrope(16, sliding_window=262144),
    "phi-4": _variant("phi3", theta=2.5e5),
    "phi-4-mini": _longrope(12, {"partial_rotary_factor": 0.75}, tie_word_embeddings=True),
    "granite-3": _granite("granite"),
    "gemma-3": _gemma3(7, query_pre_attn_scalar=64),
    "gemma-3-27b": _gemma3(62, query_pre_attn_scalar=32, intermediate_size=32),
    "mixtral": _variant("mixtral", theta=1e6, **_EXPERTS),
    "granite-3-moe": _granite("granitemoe", **_EXPERTS),
    "granite-moe-shared": _granite("granitemoeshared", shared_intermediate_size=64, **_EXPERTS),
    "qwen3-moe": _variant("qwen3_moe", head_dim=64, norm_topk_prob=True, **_QWEN_EXPERTS),
    "qwen3-vl": _qwen3_vl("qwen3_vl_text"),
    "qwen3-vl-moe": _qwen3_vl("qwen3_vl_moe_text", **_QWEN_EXPERTS),
    "qwen3.5": _qwen35("qwen3_5_text", tie_word_embeddings=True),
    "qwen3.5-moe": _qwen35("qwen3_5_moe_text", shared_expert_intermediate_size=64, **_QWEN_EXPERTS),
    "gemma-4": _gemma4("wwg", **_K_AS_V),
    "gemma-4-moe": _gemma4(
        "wg",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=3,
        moe_intermediate_size=96,
        **_K_AS_V,
    ),
    "gemma-4-e": _gemma4(
        "wwgwg",
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=len(TOKENS),
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "gpt-oss": _variant(
        "gpt_oss",
        "yarn",
        1.5e5,
        _YARN | {"truncate": False},
        head_dim=64,
        sliding_window=40,
        layer_types=["sliding_attention", "full_attention"],
        attention_bias=True,
        **_EXPERTS | {"num_experts_per_tok": 4},
    ),
}

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "granitemoeshared": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}


def architecture(config):
    return _ARCHITECTURES.get(config["model_type"], config["model_type"])


def head_size(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def expert_count(config):
    return config.get("num_local_experts") or config.get("num_experts")


def layer_config(config, index):
    """Returns `config` as it holds for one layer, with its kind and whether it shares KV."""
    kinds = config.get("layer_types", [])
    kind = kinds[index] if index < len(kinds) else "full_attention"
    shared = config.get("num_kv_shared_layers", 0)
    shares_kv = shared > 0 and index >= config["num_hidden_layers"] - shared
    own = {"kind": kind, "shares_kv": shares_kv}
    if kind != "full_attention":
        own["attention_k_eq_v"] = False
    elif "global_head_dim" in config:
        own["head_dim"] = config["global_head_dim"]
        if "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if shares_kv and config.get("use_double_wide_mlp"):
        own["intermediate_size"] = 2 * config["intermediate_size"]
    return config | own
