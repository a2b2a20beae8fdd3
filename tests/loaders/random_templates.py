"""Compares random templates with Jinja2: python -m tests.loaders.random_templates COUNT SEED."""

# ruff: noqa: SIM905 - as lists, the tables of words would take a hundred lines.

import collections
import random
import sys
import warnings

from tests.loaders.chat_driver import REFUSAL, bare_tokenizer, ours, theirs

VARIABLES = {
    "s": " Hé, 'ΟΔΟΣ' <b>\u2003x\r\ny ",
    "n": 3,
    "f": 2.5,
    "big": 10**20,
    "xs": [3, 1, 2, 1],
    "words": ["b", "A", "a", "", "é\"'"],
    "d": {"b": 1, "A": [None, True], "items": "i", "pop": 0.1, "k": {"b": "x"}},
    "ds": [{"k": "b", "b": 2}, {"k": "A"}, {"k": "a", "b": 0}],
    "a": "given",
}
NAMES = ["a", "b", "c"]
STRINGS = [
    "''",
    "'a'",
    "'b'",
    "'k'",
    "' '",
    "','",
    "'<é>'",
    "'\\n'",
    '"it\'s"',
    "'12'",
    "' -1.5e1'",
]
STRINGS += ["'items'", "'k.b'", "'value'", "'a-b c'", "s", "(s|safe)", "('<'|safe)"]
NUMBERS = ["0", "1", "2", "-1", "-2", "7", "0.5", "1.0", "1e16", "true", "false", "n", "f", "big"]
OTHERS = [*NAMES, "xs", "words", "d", "ds", "none", "missing", "[]", "{}", "ns.v", "range(3)"]
OPERATORS = [*"+ + - * / // % ~ == != < <= > >= in and or".split(), "not in"]
ATTRIBUTES = "b k items pop title index missing 0 _x".split()
LOOP = "index index0 first last length revindex revindex0 previtem nextitem".split()
TESTS = """boolean defined even false float integer iterable mapping none number odd sequence string
    true undefined divisibleby(#) sameas(false) sameas(none) eq(@) ne(@) lt(@) ge(@)
    in(@)""".split()
# In these @ stands for any expression, $ for a string and # for a number.
FILTERS = """capitalize default(@) d(@,true) e float int int(@) indent indent(#,true) lower upper
    indent($,blank=true) replace($,@) replace($,$,#) safe string title trim trim($) tojson count
    tojson(indent=#) tojson(true,sort_keys=true) tojson(separators=($,$)) dictsort dictsort(true)
    dictsort(by='value',reverse=true) first last length list list items items|list join join(@)
    join($,$) map('upper')|list map('default',@)|list map(attribute=$)|list max min unique|list
    map(attribute=$,default=@)|join max(attribute=$) reject|list select select('in',@)|list reverse
    selectattr($)|list rejectattr($,'equalto',@)|list selectattr($,'defined')|first reverse|list
    sort sort(true) sort(attribute=$) sort(case_sensitive=true) unique(true,$)|list""".split()
METHODS = """strip() lstrip($) rstrip($) split() split($) split($,#) split(none,#) splitlines()
    startswith($) endswith(($,$)) find($) join(@) lower() upper() capitalize() replace($,$)
    get(@) get($,@) items()|list keys() values()|list""".split()
TEXTS = ["", "", "x", " ", "\n", "  \n  ", "\t", "\r\n", " y \n\n", "\u00a0", "}", "\n\x0c"]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice

    def fill(self, pattern, depth):
        choices = {
            "@": lambda: self.expression(depth - 1),
            "$": lambda: self.pick(STRINGS),
            "#": lambda: self.pick(NUMBERS[:6]),
        }
        return "".join(choices[c]() if c in choices else c for c in pattern)

    def expression(self, depth):
        if depth <= 0:
            return self.pick(self.pick([STRINGS, NUMBERS, OTHERS, OTHERS, NAMES]))
        pattern = self.pick(
            [
                "@",
                f"@ {self.pick(OPERATORS)} @",
                f"(@ {self.pick(OPERATORS)} @)",
                f"# {self.pick(OPERATORS)} # {self.pick(OPERATORS)} #",
                f"@|{self.pick(FILTERS)}",
                f"{self.pick(['$', 'xs', 'words', 'd', 'ds'])}|{self.pick(FILTERS)}",
                f"(@ is {self.pick(['', 'not '])}{self.pick(TESTS)})",
                f"{self.pick(['$', '$', 'd', '(@)'])}.{self.pick(METHODS)}",
                f"(@).{self.pick(ATTRIBUTES)}",
                self.pick(["(@)[@]", "(@)[#]", "(@)[#:]", "$[:#]", "$[#:#:#]", "xs[#::#]"]),
                self.pick(
                    ["[@, @]", "(@,)", "{$: @, #: @}", "dict(d, k=@)", "range(#, #, #)|list"]
                ),
                self.pick(["not @", "-#", "-@", "(@ if @)", "(@ if @ else @)", "$ + $"]),
            ]
        )
        return self.fill(pattern, depth)

    def tag(self, inside, ends="%%"):
        signs = ["", "", "", "-", "+"]
        closing = self.pick(signs[:4] if ends == "{}" else signs)
        return f"{{{ends[0]}{self.pick(signs)} {inside} {closing}{ends[1]}}}{self.pick(TEXTS)}"

    def body(self, depth, in_loop=False):
        return "".join(self.statement(depth, in_loop) for _ in range(self.random.randint(1, 4)))

    def statement(self, depth, in_loop):
        name, value = self.pick(NAMES), self.expression(self.pick([0, 0, 0, 1]))
        simple = [
            self.tag(value, "{}"),
            self.tag(name, "{}"),
            self.tag(f"set {name} = {value}"),
            self.tag(f"set ns.v = {value}"),
            self.tag(self.fill(self.pick(["m()", "m(@)", "m(c=@)"]), 1) + " if m is defined", "{}"),
            self.tag("a {{ comment", "##"),
        ]
        if in_loop:
            simple.append(self.tag(f"loop.{self.pick(LOOP)}", "{}"))
            leave = self.tag(self.pick(["break", "continue"]))
            simple.append(self.tag(f"if {value}") + leave + self.tag("endif"))
        kind = self.pick(["", "", "", "if", "for", "for", "set", "macro", "generation", "raw"])
        if depth == 0 or not kind:
            return self.pick(simple)
        loop = self.pick(
            [f"{name} in xs", f"{name} in words", "a, b in d|items", f"c in ({value})"]
        )
        heads = {
            "if": value,
            "for": loop + self.pick(["", "", " if ns.v", f" if {name} != ns.v"]),
            "set": name,
            "macro": self.pick(["m(b, c=a)", "m(a=c, c=2)"]),
        }
        inner = kind == "for" or (in_loop and kind in ("if", "set"))
        text = self.tag(f"{kind} {heads.get(kind, '')}") + self.body(depth - 1, inner)
        if kind in ("if", "for") and self.pick([False, True]):
            other = self.pick(["else", f"elif {name}"]) if kind == "if" else "else"
            text += self.tag(other) + self.body(depth - 1, in_loop)
        return text + self.tag(f"end{kind}")

    def template(self):
        """One of an expression, one of statements, or one of those with a slip of the pen."""
        start = "{% set ns = namespace(v=1) %}"
        kind = self.random.random()
        text = f"{{{{ [{self.expression(2)}] }}}}" if kind < 0.6 else self.body(2)
        if self.random.random() < 0.15:
            place = self.random.randrange(len(text))
            slip = self.pick(["", *"-+{}%#'\"\\(),.|:=0e \n"])
            text = text[:place] + slip + text[place + self.pick([0, 1]) :]
        return start + text


def compare(count, seed):
    """Returns how often each outcome came, and the templates on which we are wrong."""
    generator, tokenizer = Generator(seed), bare_tokenizer()
    chat = {"messages": [{"role": "user"}], "kwargs": VARIABLES}
    requests = [{**chat, "template": generator.template()} for _ in range(count)]
    outcomes, wrong = collections.Counter(), []
    for request, our in zip(requests, ours(requests), strict=True):
        with warnings.catch_warnings(action="ignore"):  # Python warns of what Jinja2 compiles.
            their = theirs(tokenizer, request)
        if our.get("text") == their.get("text"):
            outcomes["equal" if "text" in our else "both fail"] += 1
        elif "text" in our:
            wrong.append((request["template"], our, their))
        else:
            outcomes["refused by name" if REFUSAL in our["error"] else "only we fail"] += 1
    return outcomes, wrong


if __name__ == "__main__":
    outcomes, wrong = compare(int(sys.argv[1]), int(sys.argv[2]))
    print(*wrong[:20], f"{dict(outcomes)}, {len(wrong)} wrong", sep="\n")
    sys.exit(1 if wrong else 0)
