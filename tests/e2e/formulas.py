"""A Qwen3-MoE forward pass written from docs/precision.md, with every rounding spelled out.

GEMMs follow the contract's order. Other sums and exp are taken in fp64, so they differ
from the daemon's in the last bits of fp32. On the tests' inputs the next rounding erases that.
"""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file


def B(x):
    return x.bfloat16().float()


def dot(x, weight):
    """Products of bf16 values are exact in fp32, so a running sum is a chain of fused steps."""
    products = (x[..., None, :] * weight).numpy()
    return torch.from_numpy(products.cumsum(-1, dtype="float32")[..., -1])


def table(positions, base, dim):
    frequencies = 1 / (base ** (torch.arange(0, dim, 2) / dim).double()).float()
    angles = (positions[:, None] * frequencies).double()
    return angles.cos().float(), angles.sin().float()


def attend(q, k, v, seen, scale, sinks=-torch.inf):
    scores = (q.double() @ k.double().mT).masked_fill(~seen, -torch.inf) * scale
    highest = scores.amax(-1, keepdim=True)
    p = (scores - highest).exp()
    total = p.sum(-1, keepdim=True) + (sinks - highest).exp()
    return B((B(p.float()).double() @ v.double() / total).float())


@dataclass
class Formulas:
    moe_gate_fp32: bool = False
    rope_fp32: bool = False
    high_precision_norm: bool = False
    lm_head_fp32: bool = False

    def load(self, folder):
        """The tensors of the first layer, and those outside the layers, by short names."""
        self.config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.w = {
            name.removeprefix("model.").removeprefix("layers.0.").removesuffix(".weight"): t.float()
            for name, t in tensors.items()
        }

    def logits(self, folder, tokens):
        """For one layer and at most one tile of keys."""
        self.load(folder)
        h = self.w["embed_tokens"][tokens]
        h = B(h + self.attention(self.norm(h, "input_layernorm")))
        h = B(h + torch.stack([self.experts(x) for x in self.norm(h, "post_attention_layernorm")]))
        return self.head(h, "lm_head")

    def head(self, h, name):
        logits = dot(self.norm(h, "norm"), self.w[name])
        return logits if self.lm_head_fp32 else B(logits)

    def linear(self, x, name):
        return B(dot(x, self.w[name]))

    def inverse_rms(self, x):
        mean = x.double().square().mean(-1, keepdim=True).float()
        return 1 / (mean + self.config["rms_norm_eps"]).sqrt()

    def norm(self, x, name, fp32=False):
        unit = x * self.inverse_rms(x)
        return self.w[name] * unit if fp32 else B(self.w[name] * B(unit))

    def rope(self, x, fp32):
        dim, base = x.shape[-1], self.config["rope_parameters"]["rope_theta"]
        cos, sin = (each.repeat(1, 2) for each in table(torch.arange(x.shape[-2]), base, dim))
        turned = torch.cat([-x[..., dim // 2 :], x[..., : dim // 2]], -1)
        return B(x * cos + turned * sin) if fp32 else B(B(x * B(cos)) + B(turned * B(sin)))

    def attention(self, x):
        dim, precise = self.config["head_dim"], self.high_precision_norm
        q, k, v = (
            self.linear(x, f"self_attn.{name}_proj").unflatten(1, (-1, dim)).transpose(0, 1)
            for name in "qkv"
        )
        q = self.rope(B(self.norm(q, "self_attn.q_norm", precise)), self.rope_fp32)
        k = self.rope(self.norm(k, "self_attn.k_norm", precise), self.rope_fp32 or precise)
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))

        heads = attend(q, k, v, torch.ones(len(x), len(x)).tril().bool(), dim**-0.5)
        return self.linear(heads.transpose(0, 1).flatten(1), "self_attn.o_proj")

    def experts(self, x):
        gate = (lambda value: value) if self.moe_gate_fp32 else B
        logits = gate((gate(self.w["mlp.gate"]).double() @ x.double()).float())
        chosen = logits.argsort(descending=True, stable=True)[: self.config["num_experts_per_tok"]]
        total = 0
        for expert, weight in zip(chosen, gate(logits[chosen].softmax(0)), strict=True):
            name = f"mlp.experts.{expert}"
            silu = B(torch.nn.functional.silu(self.linear(x, f"{name}.gate_proj")))
            inner = B(silu * self.linear(x, f"{name}.up_proj"))
            total += weight.double() * self.linear(inner, f"{name}.down_proj").double()
        return B(total.float())
