from torch import Tensor

from lockstep.torch._layout import Layout
from lockstep.torch.layers.tracer import Tracer


class Batch:
    """What the layers of one forward pass share. It is no dataclass, because FSDP casts those."""

    def __init__(
        self, layout: Layout, token_ids: Tensor | None, tracer: Tracer | None = None
    ) -> None:
        self.layout, self.token_ids, self._tracer = layout, token_ids, tracer
        # While this is a list, each layer with a learned router adds its logits to it.
        self.router_logits: list[Tensor] | None = None
        self.latest_router_logits: Tensor | None = None  # on their way from a router to its layer

    def trace(
        self, name: str, value: Tensor | None, first_position: int = 0, ratio: int = 1
    ) -> None:
        """Names a value as the daemon's layer does. It has a row for every `ratio` tokens."""
        if self._tracer:
            self._tracer.add(name, value, first_position, ratio)

    def next_scope(self) -> None:
        """The values that follow belong to the next sublayer, or to the head."""
        if self._tracer:
            self._tracer.next_scope()
