"""What Python must spell out for type checkers and signatures agrees with the daemon."""

import dataclasses
import re
import subprocess
import typing
from pathlib import Path

import pytest

import lockstep
from lockstep import _api, _native, _requests
from lockstep.torch._plan import model_types
from tests.families import FAMILIES
from tests.harness.daemon import BIN

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("name", "literal"),
    [("pause_mode", _requests.PauseMode), ("logprobs_mode", _requests.LogprobsMode)],
)
def test_a_literal_type_has_the_values_of_its_enum(name, literal):
    assert typing.get_args(literal) == tuple(_api.enum_values(name))


@pytest.mark.parametrize("name", ["Precision", "ServerInfo", "WeightSpan"])
def test_a_result_has_the_fields_of_its_message(name):
    fields = {field.name for field in dataclasses.fields(getattr(lockstep, name))}
    assert fields == _api.field_numbers(name).keys()


def test_the_c_abi_takes_every_precision_switch():
    assert set(_native.Precision._fields) == _api.field_numbers("Precision").keys()


def test_the_default_precision_is_rl_modes(client):
    assert lockstep.Precision() == client.info().precision


def test_the_default_address_has_the_daemons_default_port():
    usage = subprocess.check_output([BIN / "lockstepd", "--help"], text=True)
    [port] = re.findall(r"The gRPC port \((\d+)\)", usage)
    assert _api.DEFAULT_ADDRESS.endswith(f":{port}")


def test_the_package_takes_the_families_from_the_library_and_names_none():
    assert set(model_types().split(", ")) == set(FAMILIES)
    for path in Path(lockstep.__file__).resolve().parent.rglob("*.py"):
        words = path.read_text().lower().replace("_", "")
        assert not [each for each in FAMILIES if each.replace("_", "") in words], path
