"""Matches a file's tensors to its family's spec."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ggufleet.modelfile import ModelFile
from ggufleet_kernels.weights import Attention, Matrix, Norm
from ggufleet_worker.model.families import FAMILIES
from ggufleet_worker.model.rope import pair_halves
from ggufleet_worker.model.source import Source
from ggufleet_worker.model.spec import Spec
from ggufleet_worker.model.transformer import Layer, Model


def load_model(file: ModelFile, usable: NDArray[np.bool_], context: int | None = None) -> Model:
    """The model in `file`, or a ModelError if any part of it would not be run as it was trained.

    `usable[i]` says whether token i may be sampled; output rows past its end never may. `context`
    is the trained one by default. Matrices are views of the file, and none is read.
    """
    source = Source(file)
    if file.architecture not in FAMILIES:
        raise source.error(
            f"its family, {file.architecture!r:.40}, is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    trained = source.count("context_length")
    context = trained if context is None else context
    if not 0 < context <= trained:
        raise source.error(
            f"a context of {context} tokens was asked for; "
            f"it must be from 1 to the {trained} that the model was trained for"
        )
    spec = FAMILIES[file.architecture](source, context)

    rows = source.rows("token_embd.weight")
    embedding = source.matrix("token_embd.weight", rows, spec.width)
    if rows < len(usable):
        raise source.error(
            f"its vocabulary has {len(usable)} tokens, but token_embd.weight has {rows} rows; "
            "convert the model again"
        )
    tied = not source.has_tensor("output.weight")
    model = Model(
        spec=spec,
        context=context,
        embedding=embedding,
        layers=tuple(_layer(source, spec, index) for index in range(spec.layers)),
        output_norm=Norm(source.vector("output_norm.weight", spec.width), spec.norm_epsilon),
        output=embedding if tied else source.matrix("output.weight", rows, spec.width),
        usable=np.pad(usable, (0, rows - len(usable))),
    )
    source.check_all_taken()
    return model


def _layer(source: Source, spec: Spec, index: int) -> Layer:
    def norm(name: str, length: int = spec.width) -> Norm:
        return Norm(source.vector(f"blk.{index}.{name}.weight", length), spec.norm_epsilon)

    def matrix(name: str, rows: int, columns: int = spec.width) -> Matrix:
        return source.matrix(f"blk.{index}.{name}.weight", rows, columns)

    def matrices(fused_name: str, **rows: int) -> list[Matrix]:
        if not spec.fused:
            return [matrix(name, count) for name, count in rows.items()]
        whole = matrix(fused_name, sum(rows.values()))
        return [
            replace(whole, name=f"{whole.name}[{first}:{end}]", data=whole.data[first:end])
            for first, end in pairwise(accumulate(rows.values(), initial=0))
        ]

    size = spec.head_size
    q_rows, kv_rows = spec.heads * size, spec.kv_heads * size
    qkv_rows = {"attn_q": q_rows, "attn_k": kv_rows, "attn_v": kv_rows}
    q, k, v = matrices("attn_qkv", **qkv_rows)
    attention = Attention(q, k, v, size, spec.rope, spec.attention_scale)
    if local := spec.local_attention(index):
        attention = replace(attention, rope=local.rope, window=local.window)
    if spec.qkv_bias:
        biases = [source.vector(f"blk.{index}.{name}.bias", n) for name, n in qkv_rows.items()]
        attention = replace(attention, bias=np.concatenate(biases))
        # transformers gives a Llama those three only together with this one, so it is often zeros.
        name = f"blk.{index}.attn_output.bias"
        if source.has_tensor(name) and source.vector(name, spec.width).any():
            raise source.error(f"tensor {name} is not zero; only Q, K and V may have a bias")
    if spec.head_norms:
        head_norms = norm("attn_q_norm", size), norm("attn_k_norm", size)
        attention = replace(attention, head_norms=head_norms)

    gate, up = matrices("ffn_up", ffn_gate=spec.ffn_width, ffn_up=spec.ffn_width)
    return Layer(
        attention_norm=norm("attn_norm"),
        attention=_with_adjacent_pairs(attention) if spec.rotates_halves else attention,
        attention_output=matrix("attn_output", spec.width, q_rows),
        post_attention_norm=norm("post_attention_norm") if spec.post_norms else None,
        ffn_norm=norm("ffn_norm"),
        gate=gate,
        up=up,
        down=matrix("ffn_down", spec.width, spec.ffn_width),
        post_ffn_norm=norm("post_ffw_norm") if spec.post_norms else None,
    )


def _with_adjacent_pairs(attention: Attention) -> Attention:
    """Reorder the elements of Q's and K's heads alike, which changes no product of the two."""
    q, k, bias, norms = attention.q, attention.k, attention.bias, attention.head_norms
    order = pair_halves(attention.heads + attention.kv_heads, attention.head_size, attention.rope)
    if bias is not None:
        bias = np.concatenate([bias[order], bias[len(order) :]])
    if norms is not None:
        q_norm, k_norm = (replace(n, gain=n.gain[order[: attention.head_size]]) for n in norms)
        norms = q_norm, k_norm
    q, k = (replace(matrix, order=order[: matrix.rows]) for matrix in (q, k))
    return replace(attention, q=q, k=k, bias=bias, head_norms=norms)
