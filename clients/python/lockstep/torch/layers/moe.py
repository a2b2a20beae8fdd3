"""A dropless mixture-of-experts (MoE) layer: a router, routed experts, and any shared expert."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lockstep._native import RoutingRule
from lockstep.torch import _experts
from lockstep.torch._functions import sigmoid_gate
from lockstep.torch._layout import Layout
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.mlp import Mlp


class Moe(Part):
    def __init__(self, layer_site: Site, moe: Any) -> None:
        """Families name the block in different ways, and so it finds its own site."""
        names = layer_site.binding.plan.spec.names
        (block, router), (_, gate_up), (_, down) = (
            layer_site.spelling(each).split(".", 1)
            for each in (names.router, names.gate_up, names.down)
        )
        super().__init__(site := layer_site.child(block))
        self._hashed = moe.hashed
        module, weight = router.split(".", 1)
        self._router = Router(site.child(module), weight, moe)
        module, name = gate_up.split(".", 1)
        self._experts: Experts | ExpertsModule
        if down.startswith(f"{module}."):
            self._experts = ExpertsModule(site.child(module), name, down.split(".", 1)[1], moe)
        else:
            self._experts = Experts(site, gate_up, down, moe)
        self._shared = self._shared_gate = None
        if moe.shared_width:
            module = names.shared_expert.split(".")[1]
            self._shared = Mlp(site.child(module), moe.shared_width, moe.swiglu_limit)
        if moe.shared_gate:
            self._shared_gate = SharedGate(site.child("shared_expert_gate"))

    def forward(self, x: Tensor, *, batch: Batch | None = None) -> Any:
        batch = batch or Batch(Layout(x, {}), None)
        rows = x.flatten(0, 1)
        logits, weights, chosen = self._router(rows, batch.token_ids)
        batch.trace("router.logits", logits)
        batch.trace("router.expert_ids", chosen)
        batch.trace("router.weights", weights)
        batch.latest_router_logits = None if self._hashed else logits
        out = self._experts(rows, chosen, weights).view_as(x)
        batch.trace("experts.out", out)
        if self._shared is None:
            return out
        shared = self._shared(x, batch=batch, scope="shared_experts.")
        if self._shared_gate:
            shared = self._shared_gate(x, shared)
        batch.trace("shared_experts.out", shared)
        return out + shared


class SharedGate(Part):
    """Scales the shared expert's result by a sigmoid of the input."""

    LIKE = nn.Linear

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", 1, self.plan.spec.hidden_size)

    def forward(self, x: Tensor, shared: Tensor) -> Any:
        return sigmoid_gate(shared, x, self._weight.value(x.dtype))


class Router(Part):
    """Gives each token's logits, its routing weights and its experts."""

    def __init__(self, site: Site, weight: str, moe: Any) -> None:
        super().__init__(site)
        self.moe, spec, fp32 = moe, self.plan.spec, self.plan.router_weight_is_fp32
        self._weight = site.tensor(weight, moe.experts, spec.hidden_size, fp32=fp32)
        self._logit_bias = site.tensor("bias", moe.experts, fp32=fp32) if moe.bias else None
        self._bias = self.table = None
        if moe.router_bias:
            self._bias = site.tensor("e_score_correction_bias", moe.experts, fp32=True)
        if moe.hashed:
            self.table = site.tensor("tid2eid", spec.vocab_size, moe.rule.top_k)

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        rounding, rule = self.plan.rounding(x.dtype), RoutingRule(**vars(self.moe.rule))
        bias = self._bias and self._bias.value(x.dtype)
        given = self.hashed_experts(token_ids) if self.table else None
        linear = self._weight.value(x.dtype), self._logit_bias and self._logit_bias.value(x.dtype)
        logits = _experts.RouterLogits.apply(x.flatten(0, -2), *linear, rounding.router_logits)
        return logits, *_experts.Route.apply(logits, bias, given, rule, rounding.routing_weights)

    def hashed_experts(self, token_ids: Tensor | None) -> Tensor:
        assert self.table is not None
        if token_ids is None:
            raise ValueError(
                "this model chooses experts by token id; give input_ids, not inputs_embeds"
            )
        return self.table.tensor[token_ids.flatten().to(self.table.tensor.device)]


class Experts:
    """A layer's routed experts, in two fused tensors, and any biases."""

    def __init__(self, site: Site, gate_up: str, down: str, moe: Any) -> None:
        spec = site.binding.plan.spec
        self._transposed = spec.names.transposed_experts
        self._activation = _experts.Activation(
            moe.swiglu_limit or math.inf, moe.swiglu_form, interleaved=self._transposed
        )
        shapes = {gate_up: (2 * moe.width, spec.hidden_size), down: (spec.hidden_size, moe.width)}
        self._weights = [
            site.tensor(name, moe.experts, *(shape[::-1] if self._transposed else shape))
            for name, shape in shapes.items()
        ]
        self._biases = [
            site.tensor(f"{name}_bias", moe.experts, outputs) if moe.bias else None
            for name, (outputs, _) in shapes.items()
        ]

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        gate_up, down = (each.adapted(x.dtype) for each in self._weights)
        if self._transposed:
            gate_up, down = gate_up.transposed(), down.transposed()
        biases = (each and each.value(x.dtype) for each in self._biases)
        lora = *gate_up.low_rank(), *down.low_rank()
        return _experts.Experts.apply(
            x, chosen, weights, gate_up.base, down.base, *biases, self._activation, *lora
        )


class ExpertsModule(Part):
    """Where one module holds both tensors, that module is called."""

    def __init__(self, site: Site, gate_up: str, down: str, moe: Any) -> None:
        super().__init__(site)
        self._experts = Experts(site, gate_up, down, moe)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
        return self._experts(x, chosen, weights)


def check_hashed_experts(routers: list[Router], token_ids: Tensor | None) -> None:
    """The kernels take them on trust. This waits for the device, so it takes all layers at once."""
    count = routers[0].moe.experts
    if not _experts.are_experts(torch.cat([r.hashed_experts(token_ids) for r in routers]), count):
        raise ValueError(f"each row of tid2eid must hold distinct experts from 0 to {count - 1}")


def load_balancing_loss(
    router_logits: tuple[Tensor, ...], top_k: int, attention_mask: Tensor | None
) -> Tensor:
    """Switch Transformer's auxiliary loss, over the real tokens of all those layers together."""
    first = router_logits[0]
    real = torch.ones(len(first), 1, device=first.device)
    if attention_mask is not None:
        real = (attention_mask.reshape(-1, 1) != 0).to(real)
    load = share = real.new_zeros(first.shape[1])
    for logits in router_logits:
        shares = logits.float().softmax(1)
        chosen = torch.zeros_like(shares).scatter_(1, shares.topk(top_k).indices, 1)
        load, share = load + (chosen * real).sum(0), share + (shares * real).sum(0)
    tokens = (real.sum() * len(router_logits)).clamp(min=1)
    return len(load) * (load / tokens * (share / tokens)).sum()
