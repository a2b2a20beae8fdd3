"""As verl's model.external_lib, it changes attention in the second worker alone, after step 3."""

import os
from pathlib import Path

import torch


def _scale_late(_module, _inputs, output):
    return output * 1.5 if any(Path().glob("checkpoints/*/*/global_step_3")) else None


def _add_fault(_parent, name, module):
    if name == "o_proj":
        module.register_forward_hook(_scale_late)


if os.environ.get("RANK") == "1":
    torch.nn.modules.module.register_module_module_registration_hook(_add_fault)
