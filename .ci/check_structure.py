"""Checks the rules of the source tree that no compiler knows: check_structure.py [ROOT].

- A folder includes only from itself and the folders before it in FOLDERS. Every source folder must
  be listed, subfolders too, so no two folders can form a cycle.
- Locks are those of base/mutex.h, which Clang can check.
- Only the families, and the code that looks one up, branch on `model_type`.
"""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

FOLDERS = [
    "base",
    "kernels",
    "kernels/reference",
    "kernels/cpu",
    "kernels/cuda",
    "kernels/check",
    "loaders",
    "loaders/tokenizer",
    "loaders/aoa",
    "loaders/chat/jinja",
    "loaders/chat",
    "runtime/spec",
    "runtime/spec/families",
    "runtime/parallel",
    "runtime/weights",
    "runtime/cache",
    "runtime/models/layers",
    "runtime/models",
    "runtime/executor",
    "runtime/engine",
    "runtime/control",
    "server/api",
    "server/cluster",
    "server/rendezvous",
    "server/grpc",
    "server/http",
    "server/http/chat",
    "server",
    "capi",
    "clients/cli",
]
# Of what comes before them, files under these paths may include only this much.
ONLY = {
    "loaders/": ("base/",),
    "runtime/parallel/": ("base/", "kernels/"),  # It knows no model.
    "capi/": ("base/", "kernels/", "loaders/config.h", "runtime/spec/"),
    "clients/cli/": ("base/", "loaders/", "runtime/spec/"),
}
MUTEX_HEADER = "base/mutex.h"
KNOW_FAMILIES = ("runtime/spec/read_spec.cc", "runtime/spec/families/")

CPP_SUFFIXES = (".h", ".cc", ".cuh", ".cu")
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](.+?)[">]', re.MULTILINE)
COMMENT_OR_LITERAL = re.compile(
    r"""//.*|/\*[\s\S]*?\*/|R"(\w*)\([\s\S]*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.\w*|[^'\\])'"""
)
BARE_LOCK = re.compile(
    r"\bstd::(\w*mutex|lock_guard|(unique|shared|scoped)_lock|condition_variable\w*)\b"
    r"|\babsl::(\w*Mutex\w*|CondVar)\b|\bpthread_mutex_t\b|\bABSL_NO_THREAD_SAFETY_ANALYSIS\b"
)
# Functions that compare their operands, or look one up.
CPP_TESTS = (
    r"(?:compare|contains|count|find\w*|at|starts_with|ends_with"
    r"|StartsWith\w*|EndsWith\w*|StrContains|Equals\w+|strn?cmp|regex_\w+)"
)
PYTHON_TESTS = {"get", "index", "count", "find", "startswith", "endswith", "match", "search"}

Problems = Iterator[tuple[int, str]]  # each with its line


def line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def check_includes(path: str, text: str, files: set[str]) -> Problems:
    folder = os.path.dirname(path)
    if folder not in FOLDERS:
        yield 1, f"{folder}/ is not in FOLDERS; add it after all that it includes"
        return
    for match in INCLUDE.finditer(text):
        beside = os.path.normpath(os.path.join(folder, match[1]))
        target = beside if beside in files else os.path.normpath(match[1])
        if target not in files:
            continue
        if os.path.dirname(target) not in FOLDERS[: FOLDERS.index(folder) + 1]:
            yield line_of(match), f"includes {target}, whose folder is not before {folder}/"
        for part, allowed in ONLY.items():
            if path.startswith(part) and not target.startswith((part, *allowed)):
                yield line_of(match), f"includes {target}; {part} uses only {', '.join(allowed)}"


def code_of(text: str) -> str:
    """C++ without its comments and literals, but for "model_type". Lines keep their numbers."""

    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0] == '"model_type"' else " " + "\n" * match[0].count("\n")

    return COMMENT_OR_LITERAL.sub(blank, text)


def cpp_branches(code: str) -> set[int]:
    """The lines that test a model_type, or a variable that was assigned one."""
    owner = r"(?:\w+(?:\(\))?(?:\.|->|::))*"
    read = r'(?!Has|contains|count|find)\w+(?:<[\w:]+>)?[(\[](?:\w+, )?"model_type"[^()\]]*[)\]]'
    names = ["model_type_?"]

    def value() -> str:
        return rf"(?<![\w\"]){owner}(?:{read}|(?:{'|'.join(names)})\b(?:\(\))?)"

    names += re.findall(rf"[\s&](\w+)\s*=\s*{value()}\s*;", code)
    patterns = [
        rf"{value()}\s*[=!]=",
        rf"[=!]=\s*{value()}",
        rf"{value()}\.{CPP_TESTS}\(",
        rf"\b(?:switch |{CPP_TESTS})\((?:[^();]*,\s*)?{value()}",
        rf"\w\[{value()}\]",
    ]
    return {line_of(match) for pattern in patterns for match in re.finditer(pattern, code)}


def python_branches(text: str) -> set[int]:
    """The same for Python. A comparison with None only asks whether there is one."""
    nodes = list(ast.walk(ast.parse(text)))
    names = {"model_type"}

    def is_model_type(node: ast.AST) -> bool:
        match node:
            case ast.Name(id=name):
                return name in names
            case ast.NamedExpr(value=value):
                return is_model_type(value)
            case (
                ast.Attribute(attr="model_type")
                | ast.Subscript(slice=ast.Constant("model_type"))
                | ast.Call(ast.Attribute(attr="get"), [ast.Constant("model_type"), *_])
                | ast.Call(ast.Name("getattr"), [_, ast.Constant("model_type"), *_])
            ):
                return True
        return False

    def tested_by(node: ast.AST) -> list[ast.expr]:
        match node:
            case ast.Compare(comparators=[ast.Constant(None)]):
                return []
            case ast.Compare(left, _, others):
                return [left, *others]
            case ast.Match(subject=key) | ast.Subscript(slice=key):
                return [key]
            case ast.Call(ast.Attribute(owner, method), arguments) if method in PYTHON_TESTS:
                return [owner, *arguments]
        return []

    for node in nodes:
        match node:
            case (
                ast.Assign([ast.Name(name)], value)
                | ast.AnnAssign(ast.Name(name), _, ast.expr() as value)
                | ast.NamedExpr(ast.Name(name), value)
            ) if is_model_type(value):
                names.add(name)
    return {each.lineno for node in nodes for each in tested_by(node) if is_model_type(each)}


def names_a_family(text: str, files: set[str]) -> set[int]:
    """The lines with a family's model_type or class as a literal, by which to test it somehow."""
    names = [Path(file).stem for file in files if file.startswith(KNOW_FAMILIES[1])]
    literal = "|".join([*names, r"\w+ForCausalLM"])
    return {line_of(match) for match in re.finditer(f'"({literal})"', text)}


def check_file(path: str, text: str, files: set[str]) -> Problems:
    if path.endswith(".py"):
        branches = python_branches(text)
    else:
        code = code_of(text)
        yield from check_includes(path, text, files)
        for match in BARE_LOCK.finditer(code) if path != MUTEX_HEADER else ():
            yield line_of(match), f"uses {match[0]}; take a lock from {MUTEX_HEADER}"
        branches = cpp_branches(code) if "model_type" in code else set()
    if not path.startswith("clients/python/examples/"):  # An example chooses a model.
        branches |= names_a_family(text, files)
    for line in () if path.startswith(KNOW_FAMILIES) else sorted(branches):
        yield line, "branches on model_type; have the family put that fact in the ModelSpec"


def main() -> int:
    root = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1]
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=root, text=True).split("\0")
    files = {name for name in names if (root / name).is_file()}
    problems = [
        f"{path}:{line}: {problem}"
        for path in sorted(files)
        if (path.endswith(CPP_SUFFIXES) and not path.startswith("tests/"))
        or (path.endswith(".py") and path.startswith("clients/python/"))
        for line, problem in check_file(path, (root / path).read_text("utf-8"), files)
    ]
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
