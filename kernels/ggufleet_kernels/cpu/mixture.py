"""Records the phases of a mixture of experts, whose kernels are in native/experts.py."""

import numpy as np

from ggufleet_kernels.cpu.builder import Builder, Matmul, Records, Rows, pad
from ggufleet_kernels.cpu.native.experts import (
    ASSIGNMENT,
    SUM_COLUMNS,
    add_experts,
    encode_expert_hidden,
    expert_matmul,
    gather_records,
    route,
    sort_by_expert,
)
from ggufleet_kernels.cpu.native.rows import SPAN, padded
from ggufleet_kernels.cpu.program import Call, Job
from ggufleet_kernels.weights import Experts, Floats


class Mixture:
    """Adds one layer's experts to a program."""

    def __init__(self, builder: Builder, experts: Experts) -> None:
        self._builder, self._experts = builder, experts
        storage, self._choices = builder.storage, builder.rows * experts.used
        self._assignments = storage.array("assignments", ASSIGNMENT, self._choices)
        self._chosen = storage.array("chosen", np.int32, self._choices)
        self._places = storage.array("places", np.int64, self._choices)
        self._weights = storage.array("expert weights", np.float32, self._choices)

    def record(
        self, inputs: Rows, router_inputs: Rows, out: Floats, scale: float, *, accumulate: bool
    ) -> None:
        """Adds the mixture's result times `scale` to `out`, or replaces `out` with that."""
        builder, experts, shared = self._builder, self._experts, self._experts.shared
        bias = None if experts.router_bias is None else pad(experts.router_bias)
        router = Matmul(experts.router, builder.activations("router", experts.count), bias)
        matmuls = []
        if router_inputs is inputs:
            matmuls.append(router)
        else:
            builder.matmul(router_inputs, router)

        shared_results = builder.activations("shared result", experts.gate.columns)
        shared_logits = np.full((builder.rows, SPAN), np.inf, np.float32)  # whose sigmoid is 1
        if shared:
            gates, ups = (builder.activations(name, shared.up.rows) for name in ("gate", "up"))
            matmuls += [Matmul(shared.gate, gates), Matmul(shared.up, ups)]
            if shared.router:
                shared_logits = builder.activations("shared router", 1)
                matmuls.append(Matmul(shared.router, shared_logits))

        weights = experts.gate, experts.up, *(each.weight for each in matmuls)
        records = builder.encode(inputs, *weights)
        builder.phase(*(builder.matmul_job(records, each) for each in matmuls))
        builder.phase(self._route(router.out))
        results = self._run_routed(records)
        if shared:
            hidden = Rows.gated(gates, ups, experts.activation)
            builder.matmul(hidden, Matmul(shared.down, shared_results))
        own = (shared_results, shared_logits) if shared else None
        self._add(results, own, out, scale, accumulate)

    def record_routed(self, inputs: Rows, logits: Floats, out: Floats) -> None:
        """Replaces `out` with the routed experts' result alone, given the router's logits."""
        records = self._builder.encode(inputs, self._experts.gate, self._experts.up)
        self._builder.phases[-1].append(self._route(logits))
        self._add(self._run_routed(records), None, out, 1, accumulate=False)

    def _add(
        self,
        results: Floats,
        shared: tuple[Floats, Floats] | None,
        out: Floats,
        scale: float,
        accumulate: bool,
    ) -> None:
        shared_results, shared_logits = shared or (results, results)  # unread if there is none
        call = Call(
            add_experts,
            self._experts.used,
            shared is not None,
            accumulate,
            places=self._places,
            weights=self._weights,
            results=results,
            shared_results=shared_results,
            shared_logits=shared_logits,
            scale=float(scale),
            width=self._experts.gate.columns,
            out=out,
        )
        self._builder.phase(Job(call, -(-self._experts.gate.columns // SUM_COLUMNS)))

    def _route(self, logits: Floats) -> Job:
        experts = self._experts
        scales = np.ones(experts.count, np.float32) if experts.scales is None else experts.scales
        call = Call(
            route,
            experts.count,
            experts.used,
            logits=logits,
            scales=pad(scales),
            chosen=self._chosen,
            weights=self._weights,
        )
        return Job(call)

    def _run_routed(self, records: Records) -> Floats:
        """Returns the array that will hold each assignment's result."""
        builder, experts = self._builder, self._experts
        call = Call(
            sort_by_expert,
            experts.count,
            experts.used,
            chosen=self._chosen,
            assignments=self._assignments,
            places=self._places,
        )
        builder.phase(Job(call, tile=builder.rows))

        width, hidden_width = experts.gate.columns, experts.down.columns
        gates, ups, results = (
            builder.storage.activations(f"expert {name}", self._choices, size)
            for name, size in (("gate", hidden_width), ("up", hidden_width), ("result", width))
        )
        table = {"assignments": self._assignments}
        inputs = builder.records("expert records", self._choices, [experts.gate, experts.up])
        calls = [
            Call(gather_records, form, **table, inputs=records[form], width=width, out=out)
            for form, out in inputs.items()
        ]
        builder.phase(*(Job(call, experts.used) for call in calls))
        builder.phase(self._matmul_job(0, inputs, gates), self._matmul_job(1, inputs, ups))

        hidden = builder.records("expert records", self._choices, [experts.down])
        form = builder.form(experts.down)
        call = Call(
            encode_expert_hidden,
            experts.activation,
            form,
            **table,
            gate=gates,
            up=ups,
            width=hidden_width,
            out=hidden[form],
        )
        builder.phase(Job(call, experts.used))
        builder.phase(self._matmul_job(2, hidden, results))
        return results

    def _matmul_job(self, index: int, records: Records, out: Floats) -> Job:
        """Returns the job for the gate, up or down matrices, by their index in `routed`."""
        experts = self._experts
        weight = experts.routed[index]
        weights = self._builder.storage.weights[weight]
        panels = len(weights) // experts.count
        if experts.biases is None:
            biases = self._builder.zeros(experts.count * padded(weight.rows // experts.count))
        else:
            biases = pad(experts.biases[index])
        call = Call(
            expert_matmul,
            weight.type,
            self._builder.form(weight),
            assignments=self._assignments,
            weights=weights,
            panels=panels,
            blocks=weights.shape[1],
            inputs=records[self._builder.form(weight)],
            biases=biases,
            out=out,
        )
        return Job(call, experts.used * panels)
