"""The trainer's forward pass. It mirrors runtime/models/, and knows nothing of transformers.

The daemon's spec says which parts a model has. Each part finds its tensors by name, and runs as the
forward method of the module that holds them, so hooks and FSDP see the calls that they expect.
"""

from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Binding
from lockstep.torch.layers.decoder import Decoder
from lockstep.torch.layers.head import Head, Targets
from lockstep.torch.layers.slot import Slot

__all__ = ["Batch", "Binding", "Decoder", "Head", "Slot", "Targets"]
