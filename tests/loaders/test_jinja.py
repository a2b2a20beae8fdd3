"""Compares the Jinja library with Jinja2 as transformers sets it up, one feature at a time."""

import random
import struct
import unicodedata

import pytest

from tests.loaders import random_templates
from tests.loaders.chat_driver import REFUSAL, bare_tokenizer, ours, theirs

EQUAL = [
    # Space, line ends and literals
    "a\r\n  {% if 1 %}\r\n b\r  {# c #}\n\t{%+ endif +%}\n {{- 'd' -}} \n e\n\n",
    "  {% raw %}\n {{ s }} {% endraw %}\n{%- raw -%} a {%- endraw %}",
    "{{ 'a\\x41\\u00e9\\U0001F600\\101\\q\\\n\\'' \"b\" }}{{ {'a': {'b': 1}} }}{{ [[1]].0.0 }}",
    # Printing
    "{{ d }} {{ [s, missing, s|safe, (1,), (), big, 1e16, 1e-5, 100.0] }} {{ none }} {{ 1, true }}",
    "{{ d|tojson }} {{ d|tojson(indent=2, sort_keys=true) }} {{ s|tojson(ensure_ascii=true) }}",
    "{{ {1: 2, 1.5: [], none: {}, true: 3}|tojson(indent='\t', separators=(';', '=')) }}",
    "{{ '<a>' + s|safe + \"'\" }} {{ '<' ~ s|safe }} {{ (s|safe).replace('x', '<') + '&' }}",
    # Attributes come before items, and the sandbox hides what mutates.
    "{{ d['items'] }} {{ d.items is mapping }} {{ d.pop is defined }} {{ d['pop'] }}",
    "{{ ds[0]['items'] is defined }} {{ ds[0]['items']['type'] }} {{ s.title is defined }}",
    "{{ missing is sequence }} {{ missing|length }} {{ missing|list }} {{ none.a is defined }}",
    "{{ s|length }} {{ s[2] }} {{ s[-1:0:-2] }} {{ s.find('x') }} {{ s[99] is defined }}",
    "{{ -7 // 2 }} {{ -7 % 2 }} {{ 7 / 2 }} {{ 1 < 2 < 2 }} {{ big == 1e20 }} {{ true + true }}",
    "{{ 9007199254740993 == 9007199254740992.0 }} {{ -0.0 }} {{ '-0'|float }} {{ '1e3'|int }}",
    "{% if []|select %}a generator is true{% endif %}{{ none|map('upper')|list }}",
    # Scopes
    "{% set x = 1 %}{% for i in xs %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in xs %}[{{ a }}]{% endfor %}{% set a = 1 %}",
    "{% for i in xs %}[{{ a }}]{% endfor %}{% if n %}{% set a = 1 %}{% endif %}{{ a }}",
    "{% macro m(p, q=p) %}{{ p }}{{ q }}{{ x }}{% endmacro %}{% set x = 1 %}{{ m(2) }}"
    "{% for x in xs %}{{ m(q=x) }}{% endfor %}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}[{{ x }}]",
    "{% set x %}{% set y = 1 %}{{ y }}{% endset %}{{ x }}[{{ y }}]{% set p, q = 'ab' %}{{ q }}",
    # Loops
    "{% set ns = namespace(v=1) %}{% for i in xs if ns.v %}{{ i }}{% set ns.v = 0 %}{% endfor %}",
    "{% for i in xs if i > 1 %}{{ loop.length }}{{ loop.last }}{{ loop.nextitem }}{% endfor %}",
    "{% for i in xs %}{% continue %}{% else %}no pass ended{% endfor %}",
    "{{ dict(d, **{'b': 2})|dictsort }} {{ range(9, 0, -2)[1:]|list }} {{ namespace is defined }}",
    "{{ strftime_now('%Y %y %%, é')|length }}",
]
FAILING = {
    "{{ raise_exception('No ' ~ n) }}": 'the template raised "No 3"',
    "{{ missing.a }}": '"missing" is undefined',
    "{{ d.nothing + 1 }}": '"nothing" is undefined',
    "{{ s + n }}": "+ does not take values of type str and int",
    "{{ xs.append(1) }}": "a list has no method `append` that a template may call",
    "{{ d.update(a=1) }}": "a dict has no method `update` that a template may call",
    "{% set d.a = 1 %}": "expected a namespace to assign to, got a value of type dict",
    "{{ missing|tojson }}": '"missing" is undefined',
    "{{ xs|select|length }}": "expected something that has a length",
    "{{ range(100001) }}": "a range is longer than the limit of 100000",
    "{% if n %}": "expected `endif`, found the end of the template",
    "{% break %}": "`break` is outside a loop",
    "{{ 'a }}": "this string has no closing quote",
}
REFUSED = {
    "{% if 0 %}{{ xs|batch(2) }}{% endif %}": "the filter `batch`",
    "{{ s is lower }}": "the test `lower`",
    "{% with x = 1 %}{% endwith %}": "the tag `with`",
    "{% for i in xs recursive %}{% endfor %}": "a recursive loop",
    "{% macro m() %}{{ varargs }}{% endmacro %}": "`varargs`",
    "{{ 2 ** 3 }}": "the operator **",
    "{{ 0x10 }}": 'the number "0x10"',
    "{{ s.__class__ }}": "the attribute `__class__`",
    "{{ '{}'.format(1) }}": "the method `format` of a str",
    "{{ '%s' % 1 }}": "formatting a string with %",
    "{{ s.startswith('a', 1) }}": "`startswith` with 2 arguments",
    "{{ d.items }}": "printing the method `items`",
    "{{ big + 1 }}": "arithmetic on integers beyond 64 bits",
    "{{ 9223372036854775807 + 1 }}": "arithmetic on integers beyond 64 bits",
    "{{ '1_000'|int }}": 'reading "1_000" as a number',
    "{{ joiner()() }}": "the function `joiner`",
    "{{ strftime_now('%f') }}": '"%f" in `strftime_now`',
    "{% for i in xs %}{{ loop.cycle(1) }}{% endfor %}": "loop.cycle",
    "{% set g = xs|select %}{{ g|first }}{{ g|first }}": "a second pass over a filter's generator",
    "{% set ns = namespace() %}{% set ns.me = ns %}": "a Namespace inside a list, a dict or a",
}


@pytest.fixture(scope="module")
def both():
    tokenizer = bare_tokenizer()

    def render(template, **variables):
        kwargs = variables or random_templates.VARIABLES
        request = {"template": template, "messages": [{"role": "user"}], "kwargs": kwargs}
        return ours([request])[0], theirs(tokenizer, request)

    return render


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("template", EQUAL)
def test_a_template_gives_jinja2s_text(both, template):
    our, their = both(template)
    assert our.get("text") == their["text"], our


@pytest.mark.parametrize("template", FAILING)
def test_what_fails_in_jinja2_fails_with_its_line(both, template):
    our, their = both("\n\n" + template)
    assert "error" in their
    assert f"line 3: {FAILING[template]}" in our["error"]


@pytest.mark.parametrize("template", REFUSED)
def test_the_rest_of_jinja_is_refused_by_name(both, template):
    our, their = both("\n\n" + template)
    assert "text" in their
    assert f"line 3: {REFUSED[template]}" in our["error"]
    assert our["error"].endswith(REFUSAL)


def test_every_character_has_pythons_case_space_and_repr(both):
    # Python and utf8proc may know different versions of Unicode, so newer characters are left out.
    old = unicodedata.ucd_3_2_0.category
    characters = [chr(c) for c in range(0x1F200) if old(chr(c)) not in ("Cn", "Cs", "Co")]
    characters = [c for c in characters if old(c) != "Lo" or ord(c) < 0x3000]
    template = (
        "{% for c in text %}{{ [c, c|upper, c|lower, c|capitalize, c|trim, c.splitlines(),"
        " ('aΣ' ~ c)|lower, ('a' ~ c ~ 'Σ')|lower, (c ~ 'Σ')|capitalize, c|tojson(true)] }}\n"
        "{% endfor %}"
    )
    our, their = both(template, text="".join(characters) + "\ue000\U0010ffff")
    assert our["text"].split("\n") == their["text"].split("\n")


def test_floats_are_printed_as_python_prints_them(both):
    rng = random.Random(0)
    floats = [x for (x,) in struct.iter_unpack("d", rng.randbytes(8 * 3000)) if abs(x) < 1e308]
    floats += [rng.random() * 10.0**power for power in range(-8, 24) for _ in range(30)]
    floats += [10.0**power for power in range(-8, 24)]
    our, their = both("{{ floats|join('\n') }}", floats=floats)
    assert our["text"].split() == their["text"].split()


def test_a_random_template_gives_jinja2s_text_or_an_error():
    outcomes, wrong = random_templates.compare(3000, seed=0)
    assert not wrong
    assert outcomes["equal"] > 1500
    assert outcomes["refused by name"] + outcomes["only we fail"] < 150
