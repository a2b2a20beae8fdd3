"""Renders chats with chat_driver.cc, and with transformers."""

import json
import subprocess

from tests.harness.daemon import BUILD

REFUSAL = "is outside the supported subset of Jinja"


def ours(requests):
    """For each request, a dict with its text or its error."""
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(
        [BUILD / "tests/bin/chat_driver"],
        input=lines.encode(),
        capture_output=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def theirs(tokenizer, request):
    """The same of one request."""
    request = json.loads(json.dumps(request))  # As we get it: no object is in it twice.
    try:
        text = tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            chat_template=request.get("template"),
            add_generation_prompt=request.get("add_generation_prompt", False),
            continue_final_message=request.get("continue_final_message", False),
            tokenize=False,
            **request.get("kwargs", {}),
        )
    except Exception as error:  # A template can raise anything.
        return {"error": repr(error)}
    return {"text": text}


def bare_tokenizer():
    """One with no template and no special tokens."""
    import transformers  # These take seconds, which the fuzzer's seeds need not wait for.

    from tests.e2e.checkpoints import byte_tokenizer

    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())
