"""Random weights for a variant, in transformers' names and layout.

A router's choice jumps where two logits cross, so with plain random weights a rounding error would
now and then pick another expert, and no tolerance could hold. So in a model with E experts, the
first E elements of the residual stream hold well-spaced levels, in an order that depends on the
token. No layer writes to them, and they decide each router's ranking.
"""

import numpy as np

from tests.families.variants import architecture, expert_count, head_size, layer_config


def random_weights(config):
    """Yields (transformers' name, GGUF's name, values) for each tensor, the same on every call."""
    return _Weights(config).model()


class _Weights:
    def __init__(self, config):
        self.config, self.family = config, architecture(config)
        self.width, self.experts = config["hidden_size"], expert_count(config) or 0
        self.random = np.random.default_rng(0)
        self.gemma = self.family.startswith("gemma")
        self.offset = self.family == "gemma3" or self.family.startswith("qwen35")

    def matrix(self, *rows, columns=None, gain=1.0):
        columns = columns or self.width
        return self.random.normal(0, gain / columns**0.5, (*rows, columns))

    def output(self, columns, *stack, gain=1.0):
        """Returns a matrix that writes to the residual stream, but for its routing levels."""
        if self.family.startswith("qwen35"):  # whose four layers would compound fp16's rounding
            gain *= 0.15
        values = self.matrix(*stack, self.width, columns=columns, gain=gain)
        values[..., : self.experts, :] = 0
        return values

    def output_bias(self, *stack):
        return self.output(1, *stack, gain=0.2)[..., 0]

    def norm(self, length=None, gain=1.0):
        """Some families add 1 to these weights."""
        return gain * self.random.uniform(0.5, 1.5, length or self.width) - self.offset

    def model(self):
        config = self.config
        vocabulary, layers = config["vocab_size"], config["num_hidden_layers"]
        multiplier = config.get("embedding_multiplier", 1)
        table = self.matrix(vocabulary, gain=2 / multiplier)
        if self.experts:
            levels = np.tile(np.linspace(-0.3, 0.3, self.experts) / multiplier, (vocabulary, 1))
            table[:, : self.experts] = self.random.permuted(levels, axis=1)
        yield "model.embed_tokens.weight", "token_embd.weight", table
        for index in range(layers):
            for name, gguf_name, values in self.layer(layer_config(config, index)):
                yield f"model.layers.{index}.{name}", f"blk.{index}.{gguf_name}", values
        shrunk_by = multiplier * config.get("logits_scaling", 1)
        yield "model.norm.weight", "output_norm.weight", self.norm(gain=shrunk_by)
        if not config["tie_word_embeddings"]:
            yield "lm_head.weight", "output.weight", self.matrix(vocabulary, gain=2)
        if size := config.get("hidden_size_per_layer_input"):
            table = self.matrix(vocabulary, columns=layers * size, gain=2)
            yield "model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight", table
            mixing = self.matrix(layers * size)
            yield "model.per_layer_model_projection.weight", "per_layer_model_proj.weight", mixing
            norm = self.norm(size)
            yield "model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight", norm
        if config.get("mtp_num_hidden_layers"):
            yield from self.mtp_block(layers)

    def mtp_block(self, index):
        for name, gguf_name, values in self.layer(layer_config(self.config, index)):
            yield f"mtp.layers.0.{name}", f"blk.{index}.{gguf_name}", values
        projection, norm = self.matrix(self.width, columns=2 * self.width), self.norm()
        # The routing levels come from the token's embedding here too.
        projection[: self.experts] = np.eye(self.experts, 2 * self.width)
        projection[:, : self.width] /= norm + self.offset
        for name, gguf_name, values in [
            ("fc", "eh_proj", projection),
            ("pre_fc_norm_embedding", "enorm", norm),
            ("pre_fc_norm_hidden", "hnorm", self.norm()),
            ("norm", "shared_head_norm", self.norm()),
        ]:
            yield f"mtp.{name}.weight", f"blk.{index}.nextn.{gguf_name}.weight", values

    def layer(self, config):
        yield "input_layernorm.weight", "attn_norm.weight", self.norm()
        recurrent = config["kind"] == "linear_attention"
        yield from self.delta_net(config) if recurrent else self.attention(config)
        if self.gemma:
            yield from self.gemma_feed_forward(config)
            return
        renamed = self.family.startswith(("qwen35", "gpt-oss"))
        name, norm = "post_attention_norm" if renamed else "ffn_norm", self.norm()
        yield "post_attention_layernorm.weight", f"{name}.weight", norm
        if self.experts:
            yield from self.mixture(config, self.router(norm + self.offset, strength=4))
        else:
            yield from self.dense(config["intermediate_size"])

    def attention(self, config):
        size, biased = head_size(config), config.get("attention_bias")
        q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
        yield "self_attn.o_proj.weight", "attn_output.weight", self.output(q)
        if biased:  # a Qwen2 that is recast as a Llama gets zeros
            bias = self.output_bias() * (self.family != "llama")
            yield "self_attn.o_proj.bias", "attn_output.bias", bias
        if self.family == "phi3":
            yield "self_attn.qkv_proj.weight", "attn_qkv.weight", self.matrix(q + 2 * kv)
            return
        parts = "q" if config["shares_kv"] else "qk" if config.get("attention_k_eq_v") else "qkv"
        for part in parts:
            rows = kv if part != "q" else 2 * q if self.family.startswith("qwen35") else q
            yield f"self_attn.{part}_proj.weight", f"attn_{part}.weight", self.matrix(rows)
            if biased or self.family == "qwen2":
                bias = self.random.normal(0, 0.5, rows)
                yield f"self_attn.{part}_proj.bias", f"attn_{part}.bias", bias
            if part != "v" and (self.gemma or self.family.startswith("qwen3")):
                # Gemma 4 does not scale Q.K, and leaves that to these gains.
                norm = self.norm(size, size**-0.25 if self.family == "gemma4" else 1)
                yield f"self_attn.{part}_norm.weight", f"attn_{part}_norm.weight", norm
        if self.family == "gpt-oss":
            yield "self_attn.sinks", "attn_sinks.weight", self.random.uniform(1, 6, q // size)

    def delta_net(self, config):
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        rows, taps = 2 * keys + heads * size, config["linear_conv_kernel_dim"]
        qkv, conv = self.matrix(rows), self.matrix(rows, 1, columns=taps)
        # K resembles Q. Were q.k near 0 at an early token, the norm would magnify its rounding.
        for values in (qkv, conv):
            values[keys : 2 * keys] = 0.9 * values[:keys] + 0.4 * values[keys : 2 * keys]
        # Some heads forget within a few tokens, and others remember for hundreds.
        decay = np.log(self.random.permutation(np.geomspace(0.003, 1, heads)))
        for name, gguf_name, values in [
            ("in_proj_qkv.weight", "attn_qkv.weight", qkv),
            ("in_proj_z.weight", "attn_gate.weight", self.matrix(heads * size)),
            ("in_proj_b.weight", "ssm_beta.weight", self.matrix(heads)),
            ("in_proj_a.weight", "ssm_alpha.weight", self.matrix(heads)),
            ("conv1d.weight", "ssm_conv1d.weight", conv),
            ("A_log", "ssm_a", decay),
            ("dt_bias", "ssm_dt.bias", self.random.normal(0, 1, heads)),
            ("norm.weight", "ssm_norm.weight", self.norm(size) + self.offset),
            ("out_proj.weight", "ssm_out.weight", self.output(heads * size)),
        ]:
            yield f"linear_attn.{name}", gguf_name, values

    def dense(self, hidden, module="mlp", suffix=""):
        yield f"{module}.down_proj.weight", f"ffn_down{suffix}.weight", self.output(hidden)
        if self.family == "phi3":
            yield "mlp.gate_up_proj.weight", "ffn_up.weight", self.matrix(2 * hidden)
            return
        for part in ("gate", "up"):
            yield f"{module}.{part}_proj.weight", f"ffn_{part}{suffix}.weight", self.matrix(hidden)

    def router(self, gain, strength):
        """Returns a router whose logits follow the routing levels, seen through `gain`."""
        values = self.matrix(self.experts, gain=0.02)
        values[:, : self.experts] = self.random.permutation(np.eye(self.experts)) * strength
        return values / gain

    def routed(self, module, hidden):
        gate_up, down = self.matrix(self.experts, 2 * hidden), self.output(hidden, self.experts)
        if self.family == "gpt-oss":  # which stores them transposed, and clamps at 7
            gate_up, down = gate_up.mT * 3, down.mT / 5
        yield f"{module}.gate_up_proj", "ffn_gate_up_exps.weight", gate_up
        yield f"{module}.down_proj", "ffn_down_exps.weight", down

    def mixture(self, config, router):
        hidden = config.get("moe_intermediate_size", config["intermediate_size"])
        module = "block_sparse_moe" if self.family == "granitemoe" else "mlp"
        name = "router" if self.family in ("granitemoe", "gpt-oss") else "gate"
        yield f"{module}.{name}.weight", "ffn_gate_inp.weight", router
        yield from self.routed(f"{module}.experts", hidden)
        if self.family == "gpt-oss":
            bias = self.random.normal(0, 0.02, self.experts)
            bias[1] = -30  # a moderate bias would bring logits close together
            yield "mlp.router.bias", "ffn_gate_inp.bias", bias
            bias = self.random.normal(0, 1, (self.experts, 2 * hidden))
            yield "mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias", bias
            yield "mlp.experts.down_proj_bias", "ffn_down_exps.bias", self.output_bias(self.experts)
        if shared := config.get("shared_expert_intermediate_size"):
            yield from self.dense(shared, "mlp.shared_expert", "_shexp")
            yield "mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", self.matrix(1)
        if shared := config.get("shared_intermediate_size"):
            gate_up = self.matrix(2 * shared)
            yield "shared_mlp.input_linear.weight", "ffn_gate_up_shexp.weight", gate_up
            yield "shared_mlp.output_linear.weight", "ffn_down_shexp.weight", self.output(shared)

    def gemma_feed_forward(self, config):
        # Updates are small, or rounding K and V to fp16 would snowball through many layers.
        small = 0.2 if self.family == "gemma3" else 0.6
        yield "post_attention_layernorm.weight", "post_attention_norm.weight", self.norm(gain=small)
        yield "pre_feedforward_layernorm.weight", "ffn_norm.weight", self.norm()
        yield "post_feedforward_layernorm.weight", "post_ffw_norm.weight", self.norm(gain=small)
        yield from self.dense(config["intermediate_size"])
        if self.family == "gemma4":
            yield "layer_scalar", "layer_output_scale.weight", self.random.uniform(0.6, 0.9, 1)
        if self.experts:
            gain = self.norm()
            yield "router.scale", "ffn_gate_inp.scale", gain * self.width**0.5
            yield "router.proj.weight", "ffn_gate_inp.weight", self.router(gain, strength=1.5)
            yield "router.per_expert_scale", "ffn_down_exps.scale", self.norm(self.experts)
            yield from self.routed("experts", config["moe_intermediate_size"])
            for when, number in [("post", 1), ("pre", 2), ("post", 2)]:
                name = f"{when}_feedforward_layernorm_{number}.weight"
                yield name, f"{when}_ffw_norm_{number}.weight", self.norm()
        if size := config.get("hidden_size_per_layer_input"):
            yield "per_layer_input_gate.weight", "inp_gate.weight", self.matrix(size)
            yield "per_layer_projection.weight", "proj.weight", self.output(size)
            yield "post_per_layer_input_norm.weight", "post_norm.weight", self.norm(gain=small)
