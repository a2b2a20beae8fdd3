"""Each field of vLLM's and SGLang's requests is implemented, changes nothing, or is refused."""

import pytest

from tests.e2e import checkpoints
from tests.http_api.request_fields import CHAT_TEMPLATE, CONTROL, EOS, GENERATING, Beside
from tests.http_api.wire import SURFACES, Server


@pytest.fixture(scope="module")
def daemon(folder, tmp_path_factory):
    """With no prefix cache, a request's reply is the same each time."""
    ending = checkpoints.edit_config(
        folder, tmp_path_factory.mktemp("fields") / "model", eos_token_id=EOS
    )
    (ending / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    flags = ["--enable-rl", "--enable-return-routed-experts", "--enable-prefix-caching=false"]
    with Server(ending, *flags) as running:
        yield running


def request(kind, fields):
    if kind.section is None:
        return kind.body | fields
    return kind.body | {kind.section: kind.body.get(kind.section, {}) | fields}


def answer(daemon, kind, fields):
    reply = daemon.post(kind.path, request(kind, fields))
    for part in reply if isinstance(reply, list) else [reply]:
        if part is not None:
            part.pop("created", None)
    return reply


def assert_defaults_pass(daemon, kind):
    given = request(kind, {})
    given = given.get(kind.section, {}) if kind.section else given
    spelt_out = {name: kind.defaults.get(name) for name in kind.names if name not in given}
    assert answer(daemon, kind, spelt_out) == answer(daemon, kind, {})


def assert_ignored(daemon, kind):
    assert answer(daemon, kind, kind.ignored) == answer(daemon, kind, {})


def assert_refused(daemon, kind):
    for name, value in (kind.refused | {"novelty": False}).items():
        reply = daemon.send("POST", kind.path, json=request(kind, {name: value}))
        assert reply.status_code == 400, name
        error = reply.json()["error"]
        path = f"{kind.section}.{name}" if kind.section else name
        assert (error["param"], error["type"]) == (path, "BadRequestError")
        assert path in error["message"]
        assert "implement" in error["message"], error


@pytest.mark.parametrize("check", [assert_defaults_pass, assert_ignored, assert_refused])
@pytest.mark.parametrize("name", GENERATING)
def test_what_is_off_or_ignored_changes_nothing_and_the_rest_is_refused(daemon, name, check):
    check(daemon, GENERATING[name])


@pytest.mark.parametrize("name", GENERATING)
def test_each_implemented_field_changes_the_reply(daemon, name):
    kind = GENERATING[name]
    for field, on in kind.implemented.items():
        value, others = (on.value, on.others) if isinstance(on, Beside) else (on, {})
        assert answer(daemon, kind, others | {field: value}) != answer(daemon, kind, others), field


@pytest.mark.parametrize("surface", SURFACES)
def test_min_tokens_bans_the_end_of_sequence_token_even_if_it_is_ignored(daemon, surface):
    sampling = {"max_tokens": 4, "min_tokens": 3, "ignore_eos": True, "logit_bias": {EOS: 100}}
    tokens, _ = daemon.sampled(surface, **sampling)
    assert [token == EOS for token in tokens] == [False, False, False, True]
    assert daemon.expected(**sampling)[0] == [EOS] * 4  # Over gRPC it is an ordinary token.


def test_sglangs_control_requests_keep_the_same_rules(server, folder, monkeypatch):
    monkeypatch.setitem(CONTROL["UpdateWeightFromDiskReqInput"].body, "model_path", str(folder))
    for kind in CONTROL.values():
        for check in (assert_refused, assert_defaults_pass, assert_ignored):
            check(server, kind)
