"""An agent loop, as a user of verl writes one."""

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register


@register("two_drafts")
class TwoDrafts(AgentLoopBase):
    """Asks twice with one prompt, in words of its own, and returns both without log-probs."""

    async def run(self, sampling_params, raw_prompt, sampling=None, edit=False, **_):
        prompt = await self.ct_build_initial_tokens(list(raw_prompt))
        outputs = []
        for _ in range(2):
            reply = await self.server_manager.generate(
                "drafts",
                prompt_ids=prompt,
                sampling_params={"ignore_eos": True, **(sampling or {})},
            )
            tokens = reply.token_ids
            outputs.append(
                AgentLoopOutput(
                    prompt_ids=prompt,
                    response_ids=[*tokens[:-1], tokens[-1] ^ 1] if edit else tokens,
                    response_mask=[1] * len(tokens),
                    metrics={},
                )
            )
        return outputs
