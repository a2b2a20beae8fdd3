"""One layer of DeepSeek-V3 and of DeepSeek-V4, written from docs/precision.md as formulas.py is."""

import torch
from torch.nn.functional import silu, softplus

from tests.e2e.formulas import B, Formulas, attend, dot, table
from tests.families.deepseek_v4 import SLIDING, SPARSE


def turn(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def rotate_tail(x, positions, base, dim, rotated):
    """`rotated(x, cos, sin)` makes the last `dim` channels, whose pairs are interleaved."""
    cos, sin = (each.repeat_interleave(2, 1) for each in table(positions, base, dim))
    return B(torch.cat([x[..., :-dim], rotated(x[..., -dim:], cos, sin)], -1))


class MlaFormulas(Formulas):
    """The layer is dense, and the config's epsilon is that of MLA's norms."""

    def rope(self, x, fp32):
        def rotated(x, cos, sin):
            return x * cos + turn(x) * sin if fp32 else B(x * B(cos)) + B(turn(x) * B(sin))

        base, dim = self.config["rope_parameters"]["rope_theta"], self.config["qk_rope_head_dim"]
        return rotate_tail(x, torch.arange(x.shape[-2]), base, dim, rotated)

    def attention(self, x):
        c, precise = self.config, self.high_precision_norm
        nope, rank, heads = c["qk_nope_head_dim"], c["kv_lora_rank"], c["num_attention_heads"]
        q = B(self.norm(self.linear(x, "self_attn.q_a_proj"), "self_attn.q_a_layernorm", precise))
        q = self.linear(q, "self_attn.q_b_proj").unflatten(1, (heads, -1)).transpose(0, 1)
        q = self.rope(q, self.rope_fp32)
        key = self.rope(self.linear(x, "self_attn.kv_a_proj_with_mqa"), self.rope_fp32)
        key[:, :rank] = B(self.norm(key[:, :rank], "self_attn.kv_a_layernorm", precise))

        up = self.w["self_attn.kv_b_proj"].unflatten(0, (heads, -1))[:, None]
        absorbed = torch.cat([B(dot(q[..., :nope], up[:, :, :nope].mT)), q[..., nope:]], -1)
        seen = torch.ones(len(x), len(x)).tril().bool()
        latents = attend(absorbed, key, key[:, :rank], seen, q.shape[-1] ** -0.5)
        values = B(dot(latents, up[:, :, nope:]))
        return self.linear(values.transpose(0, 1).flatten(1), "self_attn.o_proj")

    def experts(self, x):
        inner = B(B(silu(self.linear(x, "mlp.gate_proj"))) * self.linear(x, "mlp.up_proj"))
        return self.linear(inner, "mlp.down_proj")


class CompressedFormulas(Formulas):
    """The layer is not hashed, and its RoPE is not scaled."""

    def logits(self, folder, tokens):
        self.load(folder)
        streams = self.w["embed"][tokens][:, None].repeat(1, self.config["hc_mult"], 1)
        for name, sublayer in ("attn", self.attention), ("ffn", self.moe):
            x, write, matrix = self.read(streams, f"hc_{name}_")
            delta = sublayer(self.norm(x, f"{name}_norm"))
            mixed = B(dot(B(matrix).mT, streams.mT[:, None]))
            streams = B(B(B(write)[..., None] * delta[:, None]) + mixed)
        return self.head(self.read(streams, "hc_head_")[0], "head")

    def read(self, streams, name):
        n, epsilon, flat = streams.shape[1], self.config["hc_eps"], streams.flatten(1)
        logits = flat.double() @ self.w[name + "fn"].double().T * self.inverse_rms(flat)
        part = (torch.arange(logits.shape[1]) // n).clamp(max=2)
        logits = logits * self.w[name + "scale"][part] + self.w[name + "base"]
        x = B(((logits[:, :n, None].sigmoid() + epsilon) * streams).sum(1).float())
        matrix = logits[:, 2 * n :].unflatten(1, (-1, n)).softmax(-1) + epsilon
        for axis in [1] + [2, 1] * (self.config["hc_sinkhorn_iters"] - 1):
            matrix = matrix / (matrix.sum(axis, keepdim=True) + epsilon)
        return x, (2 * logits[:, n : 2 * n].sigmoid()).float(), matrix.float()

    def rope(self, x, fp32, positions=None, sign=1):
        def rotated(x, cos, sin):
            cos, sin = (cos, sin) if fp32 else (B(cos), B(sin))
            return x * cos + turn(x) * sin * sign

        sliding = self.config["layer_types"] == [SLIDING]
        base = self.config["rope_theta" if sliding else "compress_rope_theta"]
        positions = torch.arange(x.shape[-2]) if positions is None else positions
        return rotate_tail(
            x,
            positions,
            base,
            round(self.config["head_dim"] * self.config["partial_rotary_factor"]),
            rotated,
        )

    def key(self, x, norm, positions=None):
        precise = self.high_precision_norm
        return self.rope(self.norm(x, norm, precise), self.rope_fp32 or precise, positions)

    def entries(self, x, name):
        downcast = (lambda value: value) if self.high_precision_norm else B
        bias, dim = self.w[f"{name}.ape"], len(self.w[f"{name}.norm"])
        ratio, runs = len(bias), len(x) // len(bias)
        values, gates = (
            downcast(dot(x[: runs * ratio], self.w[f"{name}.{each}"])).unflatten(0, (runs, ratio))
            for each in ("wkv", "wgate")
        )
        gates = gates + bias
        if bias.shape[1] > dim:
            values, gates = (
                torch.cat([each[..., :dim].roll(1, 0), each[..., dim:]], 1)
                for each in (values, gates)
            )
            gates[0, :ratio] = -torch.inf
        shares = downcast(gates.double().softmax(1).float())
        pooled = downcast(downcast(values * shares).double().sum(1).float())
        return self.key(pooled, f"{name}.norm", torch.arange(runs) * ratio)

    def by_head(self, low_q, name, dim):
        return self.linear(low_q, name).unflatten(1, (-1, dim)).transpose(0, 1)

    def select(self, x, low_q, visible):
        keys = self.entries(x, "attn.indexer.compressor")
        q = self.rope(self.by_head(low_q, "attn.indexer.wq_b", keys.shape[1]), self.rope_fp32)
        weights = self.linear(x, "attn.indexer.weights_proj").T[..., None]
        scores = ((q.double() @ keys.double().T).relu() * weights).sum(0)
        order = scores.masked_fill(~visible, -torch.inf).argsort(descending=True, stable=True)
        return visible & (order.argsort() < self.config["index_topk"])

    def attention(self, x):
        c, precise = self.config, self.high_precision_norm
        [kind], position = c["layer_types"], torch.arange(len(x))[:, None]
        low_q = B(self.norm(self.linear(x, "attn.wq_a"), "attn.q_norm", precise))
        q = self.by_head(low_q, "attn.wq_b", c["head_dim"])
        q = B(q * (self.inverse_rms(q) if precise else B(self.inverse_rms(q))))
        keys = self.key(self.linear(x, "attn.wkv"), "attn.kv_norm")
        seen = (position >= position.T) & (position - c["sliding_window"] < position.T)
        if kind != SLIDING:
            entries = self.entries(x, "attn.compressor")
            visible = torch.arange(len(entries)) < (position + 1) // c["compress_rates"][kind]
            chosen = self.select(x, low_q, visible) if kind == SPARSE else visible
            keys, seen = torch.cat([entries, keys]), torch.cat([chosen, seen], 1)

        sinks = self.w["attn.attn_sink"][:, None, None]
        heads = attend(self.rope(q, self.rope_fp32), keys, keys, seen, q.shape[-1] ** -0.5, sinks)
        out = self.rope(heads, self.rope_fp32, sign=-1).transpose(0, 1).flatten(1)
        groups = (c["o_groups"], -1)
        low = B(dot(out.unflatten(1, groups), self.w["attn.wo_a"].unflatten(0, groups)))
        return self.linear(low.flatten(1), "attn.wo_b")

    def expert(self, x, name):
        limit = self.config["swiglu_limit"]
        gate = self.linear(x, f"{name}.w1").clamp(max=limit)
        inner = B(B(silu(gate)) * self.linear(x, f"{name}.w3").clamp(-limit, limit))
        return self.linear(inner, f"{name}.w2")

    def moe(self, x):
        c, gate = self.config, (lambda value: value) if self.moe_gate_fp32 else B
        logits = gate((x.double() @ self.w["ffn.gate"].double().T).float())
        scores = gate(gate(softplus(logits.double()).float()).sqrt())
        order = (scores + self.w["ffn.gate.bias"]).argsort(descending=True, stable=True)
        scores = scores * (order.argsort() < c["num_experts_per_tok"])
        weights = gate(scores / gate(scores.sum(1, keepdim=True)))
        weights = gate(weights * c["routed_scaling_factor"]).double()
        routed = sum(
            weight[:, None] * self.expert(x, f"ffn.experts.{e}")
            for e, weight in enumerate(weights.T)
        )
        return B(B(routed.float()) + self.expert(x, "ffn.shared_experts"))
