"""Plants faults in a made-up tree for .ci/check_structure.py to find."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECKER = Path(__file__).resolve().parents[2] / ".ci/check_structure.py"
ENGINE, TRAINER = "runtime/engine/a.cc", "clients/python/lockstep/a.py"


@pytest.fixture
def problems(tmp_path):
    def check(files):
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        done = subprocess.run(
            [sys.executable, CHECKER, tmp_path], capture_output=True, text=True, check=False
        )
        assert (done.returncode, done.stderr) == (bool(done.stdout), "")
        return done.stdout.splitlines()

    return check


@pytest.mark.parametrize(
    ("source", "header", "allowed"),
    [
        (ENGINE, "runtime/executor/b.h", True),
        ("runtime/executor/a.cc", "runtime/engine/b.h", False),
        ("runtime/models/a.cc", "runtime/models/layers/b.h", True),
        ("runtime/models/layers/a.cc", "runtime/models/b.h", False),
        ("loaders/aoa/a.cc", "loaders/b.h", True),
        ("loaders/a.cc", "loaders/aoa/b.h", False),
        ("loaders/a.cc", "kernels/b.h", False),
        ("kernels/cuda/a.cu", "loaders/b.h", False),
        ("runtime/parallel/a.h", "kernels/b.h", True),
        ("runtime/parallel/a.h", "runtime/spec/b.h", False),
        ("capi/a.cc", "loaders/config.h", True),
        ("capi/a.cc", "loaders/b.h", False),
        ("capi/a.cc", "runtime/weights/b.h", False),
        ("server/a.cc", "tests/b.h", False),
        ("tests/a.cc", "server/b.h", True),
    ],
)
def test_includes_go_one_way(problems, source, header, allowed):
    found = problems({source: f'\n#include "{header}"', header: ""})
    assert [line.split()[:2] for line in found] == (
        [] if allowed else [[f"{source}:2:", "includes"]]
    )


@pytest.mark.parametrize("spelling", ['"../server/b.h"', "<server/b.h>", '"base/../server/b.h"'])
def test_an_include_is_known_in_any_spelling(problems, spelling):
    [problem] = problems({"base/a.h": f"#include {spelling}", "server/b.h": ""})
    assert "includes server/b.h" in problem


def test_a_cycle_with_a_folder_that_is_not_listed_is_refused_from_both_sides(problems):
    files = {"base/a.h": '#include "base/new/b.h"', "base/new/b.h": '#include "base/a.h"'}
    first, second = problems(files)
    assert first.startswith("base/a.h:1: includes base/new/b.h")
    assert "base/new/ is not in FOLDERS" in second


def test_locks_come_from_one_header(problems):
    kinds = ["mutex", "shared_mutex", "lock_guard", "unique_lock", "condition_variable_any"]
    text = "\n".join(f"std::{kind} x;" for kind in kinds)
    found = problems(dict.fromkeys([ENGINE, "base/mutex.h", "tests/a.cc"], text + "// std::mutex"))
    assert [line.split(";")[0] for line in found] == [
        f"{ENGINE}:{line}: uses std::{kind}" for line, kind in enumerate(kinds, 1)
    ]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (ENGINE, 'if (spec.model_type == "llama") return;'),
        (ENGINE, 'const bool odd = "llama" !=\n call.info().model_type();'),
        (ENGINE, 'if (json.Text("model_type") == name) return;'),
        (ENGINE, 'if (json["model_type"] == "llama") return;'),
        (ENGINE, 'return spec->model_type.starts_with("qwen");'),
        (ENGINE, 'return absl::StartsWith(spec.model_type, "qwen");'),
        (ENGINE, "return std::ranges::find(kNames, spec.model_type);"),
        (ENGINE, "return table[spec.model_type];"),
        (ENGINE, 'const auto& kind = Text(config, "model_type"); return kind == "llama";'),
        (ENGINE, 'return spec.architecture == "LlamaForCausalLM";'),
        (ENGINE, 'return Is(std::string_view(spec.model_type), "a");'),
        (TRAINER, 'odd = config.model_type.lower() == "a"'),
        (TRAINER, 'odd = config.model_type == "llama"'),
        (TRAINER, 'odd = config["model_type"] in ("llama", "qwen3")'),
        (TRAINER, 'odd = getattr(config, "model_type", "").startswith("qwen")'),
        (TRAINER, 'prefix = PREFIXES.get(config.get("model_type"))'),
        (TRAINER, "kind = config.model_type; prefix = PREFIXES[kind]"),
        (TRAINER, 'match config.model_type:\n    case "llama": pass'),
    ],
)
def test_only_a_family_may_branch_on_model_type(problems, path, text):
    [problem] = problems({path: text, "runtime/spec/families/a.cc": text, "tests/a.py": text})
    assert problem.startswith(f"{path}:1: branches on model_type")


def test_a_model_type_may_be_shown_copied_or_found_missing(problems):
    cpp = """
        // if (spec.model_type == "llama")
        if (layers == 0) return Invalid("model_type == %s has no layers", spec.model_type);
        if (mapping != nullptr && !fields.contains("model_type")) return;
        if (fields.find("model_type") == fields.end() || fields.count("model_type") == 0) return;
        info.set_model_type(spec.model_type);
    """
    python = """if "model_type" not in config or config.get("model_type") is None:
        raise ValueError(f"{info.model_type} is not {config['model_type']}")
    """
    assert problems({ENGINE: cpp, TRAINER: python}) == []
