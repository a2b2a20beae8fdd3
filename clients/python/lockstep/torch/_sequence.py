"""A sequence's log-probs without all of its logits."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch._kept import KeptSets, padded_sets
from lockstep.torch._logprobs import check_labels, logprob_temperature
from lockstep.torch._transformers import Evaluation, causal_lm_binding
from lockstep.torch.layers import Targets


def sequence_logprobs(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    temperature: float = 1.0,
    *,
    labels: Tensor | None = None,
    kept: KeptSets = None,
    logits_to_keep: int = 0,
    return_entropy: bool = False,
    return_aux_loss: bool = False,
    **inputs: Any,
) -> Any:
    """`token_logprobs` of tokens 1 onward, [batch, length - 1], with the same bits.

    The LM head runs on a few hundred or thousand tokens at a time, forward and backward, so the
    memory that it needs does not grow with the length. `model` is aligned, and may be wrapped.

    `labels` has the shape of `input_ids` and takes their place as the tokens to score. A label of
    -100 gives 0 and costs nothing. With `logits_to_keep`, only that many last tokens are scored and
    returned. `kept` is as for `token_logprobs`, with a set for each result. `return_entropy` adds a
    second result: the entropy at that temperature, over the whole vocabulary. `return_aux_loss`
    adds a last one: the load-balancing loss, or None for a family without it. Other keywords, such
    as `position_ids`, go to the model.
    """
    binding = causal_lm_binding(model, "sequence_logprobs")
    name, scored = ("input_ids", input_ids) if labels is None else ("labels", labels)
    _require_tokens("input_ids", input_ids)
    _require_tokens(name, scored)
    if scored.shape != input_ids.shape:
        raise ValueError(
            f"labels has the shape {list(scored.shape)}, and input_ids {list(input_ids.shape)}; "
            "give a label for each token, without shifting them"
        )
    most = input_ids.shape[1] - 1
    if not 0 <= logits_to_keep <= most:
        raise ValueError(f"logits_to_keep is {logits_to_keep}; expected 0, or 1 to {most}")
    scored = scored[:, 1 + most - (logits_to_keep or most) :]
    vocabulary = binding.plan.spec.vocab_size
    check_labels(name, scored, vocabulary)
    sets = padded_sets(kept, scored, vocabulary)
    targets = Targets(scored, sets, logprob_temperature(temperature), return_entropy)

    # The call goes through the wrappers, since DDP and FSDP prepare their backward pass in it.
    result = Evaluation(
        *model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            lockstep_targets=targets,
            output_router_logits=return_aux_loss,
            **inputs,
        )
    )
    if result.logprobs.dtype != torch.float32:
        raise TypeError(
            f"the log-probs have been rounded to {result.logprobs.dtype}, as an FSDP policy's "
            "output_dtype does; leave that unset, or shard with lockstep.torch.fully_shard"
        )
    wanted = tuple(itertools.compress(result, (True, return_entropy, return_aux_loss)))
    return wanted if len(wanted) > 1 else result.logprobs


def _require_tokens(name: str, tokens: Any) -> None:
    if not isinstance(tokens, Tensor):
        raise TypeError(f"{name} is a {type(tokens).__name__}; expected a tensor [batch, length]")
    if tokens.dim() != 2 or not tokens.shape[1] or tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"{name} is {tokens.dtype} of shape {list(tokens.shape)}; expected token ids of shape "
            "[batch, length], with a length of 1 or more"
        )
