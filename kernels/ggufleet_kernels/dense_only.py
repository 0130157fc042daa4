"""Lets a back end that has only a dense transformer's operations refuse every other model."""

from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ggufleet.errors import DeviceError
from ggufleet_kernels.weights import Attention, Floats, Matrix, Norm


class DenseOnly:
    """Ops that pass a dense transformer's operations on to `recorder`."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self.embed, self.attend, self.gate_up = recorder.embed, recorder.attend, recorder.gate_up

    def qkv(self, x: Any, attention: Attention) -> Any:
        extras = attention.gate, attention.sinks, attention.value_norm, attention.kv_source
        if any(extra is not None for extra in extras):
            _refuse("attention with a gate, sinks, a norm of V or a shared KV cache")
        return self._recorder.qkv(x, attention)

    def project(
        self,
        x: Any,
        inputs: Any,
        weight: Matrix,
        next_norm: Norm,
        scale: float = 1.0,
        post_norm: Norm | None = None,
        bias: Floats | None = None,
        output_scale: float = 1.0,
    ) -> Any:
        if bias is not None or output_scale != 1:
            _refuse("a bias or a scale on a layer's output")
        return self._recorder.project(x, inputs, weight, next_norm, scale, post_norm)

    def logits(
        self,
        x: Any,
        weight: Matrix,
        usable: NDArray[np.bool_],
        scale: float = 1.0,
        softcap: float | None = None,
    ) -> Any:
        if softcap is not None:
            _refuse("soft-capped logits")
        return self._recorder.logits(x, weight, usable, scale)

    def delta_net(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("Gated DeltaNet layers")

    def experts(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("a mixture of experts")

    def embed_layers(self, *arguments: Any, **keywords: Any) -> NoReturn:
        _refuse("an embedding for each layer")

    parallel_experts = experts
    gate_embedding = embed_layers


def _refuse(feature: str) -> NoReturn:
    raise DeviceError(f"the model has {feature}, which this device cannot run; choose another")
