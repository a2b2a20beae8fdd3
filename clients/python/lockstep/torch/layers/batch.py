from torch import Tensor

from lockstep.torch._layout import Layout


class Batch:
    """What the layers of one forward pass share. It is no dataclass, because FSDP casts those."""

    def __init__(self, layout: Layout, token_ids: Tensor | None) -> None:
        self.layout, self.token_ids = layout, token_ids
        # While this is a list, each learned router adds its logits to it.
        self.router_logits: list[Tensor] | None = None
