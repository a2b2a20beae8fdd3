"""The AOA language, through `lockstep convert`."""

import contextlib
import json
import os
import pickle
import resource
import subprocess

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.harness.daemon import BIN
from tests.loaders.conversions import (
    assert_same,
    convert,
    converted,
    load,
    random_program,
    refusal,
    save,
    write_config,
)


def arrays(**values):
    return {name.replace("__", "."): np.array(v, np.float32) for name, v in values.items()}


AB = arrays(a=[[1, 2], [3, 4]], b=[[5, 6], [7, 8]])
QKV = arrays(q=range(10, 18), k=range(20, 24), v=range(30, 34))
HEADS = "num_heads=8, num_key_value_groups=4, axis=0"
BY_GROUP = arrays(f=[10, 11, 20, 30, 12, 13, 21, 31, 14, 15, 22, 32, 16, 17, 23, 33])
BY_RANK = arrays(f=[10, 11, 12, 13, 20, 21, 30, 31, 14, 15, 16, 17, 22, 23, 32, 33])
GU = arrays(g=[1, 2, 3, 4], u=[5, 6, 7, 8])
FFN = "g, u -> f, fused_ffn, axis=0"
EXPERTS = arrays(l__2__e0=[1], l__2__e10=[3], l__2__e2=[2], l__10__e0=[4], l__10__e1=[5])


@pytest.mark.parametrize(
    ("tensors", "statements", "expected"),
    [
        (
            AB,
            ["a, b -> s, axis=1", "s^T -> s", "s -> x, y, axis=1"],
            arrays(x=[[1], [2], [5], [6]], y=[[3], [4], [7], [8]]),
        ),
        (AB, ["a,b -> c, axis=0c -> b,a, axis=0"], {"a": AB["b"], "b": AB["a"]}),
        (AB, ["a -> a, permute='(1,0)'", "b -> b, permute='[-1,0]'"], {n: AB[n].T for n in AB}),
        (AB, ["a -> c, axis=1"], {"c": AB["a"], "b": AB["b"]}),
        (GU, [f"{FFN},"], arrays(f=range(1, 9))),
        (GU, [f"{FFN},\nf -> h"], arrays(h=range(1, 9))),
        (GU, [f"{FFN}, dst_tp_degree=2"], arrays(f=[1, 2, 5, 6, 3, 4, 7, 8])),
        (
            arrays(**{f"e__{i:02}": [i] for i in range(12)}),
            ["e.* -> all, axis=0"],
            arrays(all=range(12)),
        ),
        (QKV, [f"q, k, v -> f, fused_qkv, {HEADS}"], BY_GROUP),
        (BY_GROUP, [f"f -> q, k, v, fused_qkv, {HEADS}"], QKV),
        (QKV, [f"q, k, v -> f, fused_qkv_old, {HEADS}, tp_degree=2"], BY_RANK),
        (BY_RANK, [f"f -> f, fused_qkv_old, {HEADS}, src_tp_degree=2, dst_tp_degree=4"], BY_GROUP),
        (
            arrays(f=[1, 2, 5, 6, 3, 4, 7, 8]),
            ["f -> g, u, fused_ffn, axis=0, tp_degree=2"],
            arrays(g=[1, 2, 3, 4], u=[5, 6, 7, 8]),
        ),
        (
            arrays(x=[1, 2, 3, 4]),
            ["x -> p[0:4], axis=0", "p[0:3] -> y, axis=0", "p_3 -> z"],
            arrays(y=[1, 2, 3], z=[4]),
        ),
        (EXPERTS, ["l.$LAYER_ID.e* -> m.$LAYER_ID, axis=0"], arrays(m__2=[1, 2, 3], m__10=[4, 5])),
        (
            arrays(l__1=[1], l__2=[2], other=7, empty=[]),
            ["l.$LAYER_ID_OFFSET -> l.$LAYER_ID_OFFSET", "bias.$LAYER_ID -> b.$LAYER_ID"],
            arrays(l__0=[1], l__1=[2], other=7, empty=[]),
        ),
        (
            arrays(w__3=[[1, 2], [3, 4]]),
            ["w.$LAYER_ID^T -> @t.$LAYER_ID", "@t.$LAYER_ID -> e.$LAYER_ID.*, axis=0, count=2"],
            arrays(e__3__0=[[1, 3]], e__3__1=[[2, 4]]),
        ),
    ],
)
def test_statements_give_these_values_and_reverse_undoes_them(
    tmp_path, tensors, statements, expected
):
    config = write_config(tmp_path, statements)
    there = converted(save(tmp_path / "source", tensors), config)
    assert_same(load_file(there / "model.safetensors"), expected)
    assert_same(load(converted(there, config, "--reverse")), tensors)


def test_random_programs_equal_numpy_and_reverse_restores_every_byte(tmp_path):
    for seed in range(40):
        tensors, statements, expected = random_program(seed)
        config = write_config(tmp_path, statements)
        there = converted(save(tmp_path / f"seed-{seed}", tensors), config)
        assert_same(load(there), expected)
        assert_same(load(converted(there, config, "--reverse")), tensors)


def test_tensors_larger_than_a_window_and_a_shard_survive(tmp_path):
    large = np.arange(700 * 16400, dtype=np.float32).reshape(700, -1)
    source = save(tmp_path / "source", {"w": large})
    (source / "config.json").write_text("{}")
    config = write_config(tmp_path, ["w^T -> a, b, axis=0"])
    there = converted(source, config, "--max-shard-mb=30")
    assert_same(load(there), dict(zip("ab", np.split(large.T, 2), strict=True)))
    assert len(list(there.glob("*.safetensors"))) == 2
    assert (there / "config.json").read_text() == "{}"
    assert_same(load(converted(there, config, "--reverse")), {"w": large})


def test_casts_round_as_torch_does_and_upcasting_is_undone_for_every_bit_pattern(tmp_path):
    patterns = np.arange(1 << 16, dtype=np.uint32)
    lows = [0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001]
    floats = np.concatenate([patterns << 16 | low for low in lows]).view(np.float32)
    floats = floats[~np.isnan(floats)]
    config = write_config(tmp_path, ["f -> b, dtype='bfloat16'", "f -> h, dtype='float16'"])
    done = convert(save(tmp_path / "fp32", {"f": floats}), config)
    assert "f: rounded from F32 to BF16" in done.stderr
    tensor = torch.from_numpy(floats)
    rounded = {"b": tensor.bfloat16().view(torch.uint16).numpy(), "h": tensor.half().numpy()}
    assert_same(load(done.folder), rounded)
    assert "f: was rounded to BF16" in convert(done.folder, config, "--reverse").stderr

    halves = {"b": patterns.astype(np.uint16), "h": patterns.astype(np.uint16).view(np.float16)}
    config = write_config(tmp_path, ["b -> b, dtype='float32'", "h -> h, dtype='float32'"])
    there = converted(save(tmp_path / "halves", halves), config)
    numbers = ~np.isnan(halves["h"])
    assert_same({"h": load(there)["h"][numbers]}, {"h": halves["h"][numbers].astype(np.float32)})
    assert_same(load(converted(there, config, "--reverse")), halves)


def test_a_merge_is_never_cut_by_a_guess(tmp_path):
    parts = arrays(a=[1, 2, 3], b=[4])
    joined = save(tmp_path / "joined", arrays(c=[1, 2, 3, 4]))
    config = write_config(tmp_path, ["a, b -> c, axis=0"], aoa_config_reverse=True)
    assert 'nothing says where to cut "c", F32 [4]' in refusal(joined, config)
    assert_same(load(converted(joined, config, "--like", save(tmp_path / "like", parts))), parts)
    short = save(tmp_path / "short", arrays(a=[1, 2], b=[4]))
    assert "gives [3], but the checkpoint has [4]" in refusal(joined, config, "--like", short)


def test_reverse_needs_no_note_where_the_statements_decide_the_sizes(tmp_path):
    cast = "f -> g, src_dtype='float16', dst_dtype='float32'"
    config = write_config(tmp_path, [f"q, k, v -> f, fused_qkv, {HEADS}", cast])
    back = converted(save(tmp_path / "source", {"g": BY_GROUP["f"]}), config, "--reverse")
    assert_same(load(back), {name: array.astype(np.float16) for name, array in QKV.items()})
    either = write_config(tmp_path, ["x -> g", "y -> g"])
    assert 'also makes "g"' in refusal(tmp_path / "source", either, "--reverse")


def test_the_note_remembers_the_degree(tmp_path):
    config = write_config(tmp_path, [f"q, k, v -> f, fused_qkv_old, {HEADS}"])
    there = converted(save(tmp_path / "source", QKV), config, "--aoa-tp-degree=2")
    assert_same(load(there), BY_RANK)
    for flags in (["--reverse"], ["--reverse", "--like", tmp_path / "source"]):
        assert_same(load(converted(there, config, *flags)), QKV)
        assert "converted with 2" in refusal(there, config, *flags, "--aoa-tp-degree=4")
    spelt = write_config(tmp_path, [f"q, k, v -> f, fused_qkv_old, {HEADS}, tp_degree=2"])
    assert_same(load(converted(there, spelt, "--reverse", "--aoa-tp-degree=1")), QKV)


@pytest.mark.parametrize(
    ("forward", "other"),
    [
        ("a, b -> c, fused_ffn, tp_degree=2", "a, b -> c, fused_ffn"),
        ("a, b -> c, fused_ffn, tp_degree=2", "a, b -> c, axis=1"),
        ("a -> c, d, axis=0", "a -> c, d, axis=1"),
        ("a^T -> c", "a -> c"),
        ("a -> c, permute='[1, 0]'", "a -> c, permute='[0, 1]'"),
        ("a -> c, dtype='float16'", "a -> c"),
        ("a -> c[0:2], axis=0", "a -> c[1:3], axis=0"),
    ],
)
def test_reverse_refuses_the_same_names_moved_in_another_way(tmp_path, forward, other):
    source = save(tmp_path / "source", AB)
    there = converted(source, write_config(tmp_path, [forward]))
    for like in ([], ["--like", source]):
        assert "but other attributes" in refusal(
            there, write_config(tmp_path, [other]), "--reverse", *like
        )


def test_reverse_reports_rounding_only_where_a_value_changes(tmp_path):
    config = write_config(tmp_path, ["a -> w, dtype='float32'", "w, b -> c, axis=0"])
    left = {"a": np.ones(1, np.float16)} | arrays(b=[1.0001])
    source = save(tmp_path / "source", left)
    there = converted(source, config)
    assert convert(there, config, "--reverse").stderr == ""
    assert "a: may be rounded" in convert(there, config, "--reverse", "--dry-run").stderr
    file = there / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-8] + left["b"].tobytes() * 2)
    for like in ([], ["--like", source]):
        done = convert(there, config, "--reverse", *like)
        assert done.stderr == "lockstep: warning: a: rounded from F32 to F16\n"
        assert_same(load(done.folder), left)


def test_reverse_never_converts_only_some_layers(tmp_path):
    config = write_config(tmp_path, ["l.$LAYER_ID.w^T -> l.$LAYER_ID.w"])
    like = ("--reverse", "--like", save(tmp_path / "like", {"l.0.w": AB["a"]}))
    more = save(tmp_path / "more", {"l.0.w": AB["a"], "l.1.w": AB["b"]})
    problem = "l.1.w: aoa_statements[0] makes it from a tensor that --like lacks"
    assert problem in refusal(more, config, *like)
    other = save(tmp_path / "other", {"l.0.w": AB["a"], "b": AB["b"]})
    assert_same(load(converted(other, config, *like)), {"l.0.w": AB["a"].T, "b": AB["b"]})
    split = write_config(tmp_path, ["e.$LAYER_ID -> x.$LAYER_ID, y.$LAYER_ID, axis=0"])
    half = save(tmp_path / "half", arrays(x__0=[1], y__0=[2], y__1=[3]))
    assert 'there is no tensor "x.1"' in refusal(half, split, "--reverse")


def test_losses_are_reported_both_ways(tmp_path):
    config = write_config(tmp_path, ["a -> _", "_ -> z", "l.$LAYER_ID -> m.$LAYER_ID"])
    done = convert(save(tmp_path / "source", AB), config, "--json")
    assert_same(load(done.folder), {"b": AB["b"]})
    report = json.loads(done.stdout)
    assert report["warnings"] == ["a: dropped; z: not written, since an add gives it no values"]
    assert report["unmatched"] == ["aoa_statements[2]"]
    assert "a: cannot be restored" in convert(done.folder, config, "--reverse").stderr
    halved = write_config(tmp_path, ["a -> x, y, axis=0", "y -> _"])
    assert "drops a part" in refusal(converted(tmp_path / "source", halved), halved, "--reverse")


def test_copies_of_one_tensor_must_agree_in_reverse(tmp_path):
    config = write_config(tmp_path, ["e -> x", "e^T -> y"])
    same = save(tmp_path / "same", {"x": AB["a"], "y": AB["a"].T})
    assert_same(load(converted(same, config, "--reverse")), {"e": AB["a"]})
    other = save(tmp_path / "other", {"x": AB["a"], "y": AB["a"]})
    assert '"x" and "y" differ' in refusal(other, config, "--reverse")


@pytest.mark.parametrize(
    ("statement", "column", "problem"),
    [
        ("a - b", 3, 'illegal character "-"'),
        ("a -> c.lora-A", 12, 'illegal character "-"; a name holds letters'),
        ("a -> c d", 9, 'expected "," or "->", found the end'),
        ("a -> c, count=3", 9, '"count" is no attribute'),
        ("a -> c, axis=9", 1, '"a" is F32 [2, 2], which has no axis 9'),
        ("a -> c, permute='[-3, 0]'", 17, "expected each axis once"),
        ("a, b -> c, fused_ffn, src_tp_degree=2", 23, '"src_tp_degree" is no attribute'),
        ("a -> c, d, fused_ffn, dst_tp_degree=2", 23, '"dst_tp_degree" is no attribute'),
        ("a -> c, d, fused_ffn, tp_degree=2, src_tp_degree=1", 23, '"tp_degree" is no attribute'),
        (f"a -> q, k, v, fused_qkv, tp_degree=2, {HEADS}", 26, '"tp_degree" is no attribute'),
        ("e.$LAYER_ID -> x.$LAYER_ID", 1, '"e.08" has a leading zero'),
        ("a b", 3, 'expected "," or "->", found "b"'),
        ("a -> c^T", 6, "^T belongs on the left"),
        ("a, b -> c", 6, "a split or a merge needs axis=N"),
        ("a, b -> c, d, axis=0", 6, "one side must be a single name"),
        ("a -> c, dtype=float32", 15, "expected a number or a quoted string"),
        ("a -> c, dtype='int8'", 15, "expected 'float16', 'bfloat16' or 'float32'"),
        ("a -> c, permute='[0, 0]'", 17, "expected each axis once"),
        ("a -> c, axes=1", 9, '"axes" is no attribute'),
        ("a -> c, d, fused_ffn, dtype='float32'", 23, '"dtype" needs a statement of its own'),
        ("a, typo -> c, axis=0", 4, 'there is no tensor "typo"'),
        ("a.$LAYERID -> c", 1, "the placeholders are"),
        ("a -> c.*, axis=0", 6, "nothing shows what * stands for"),
        ("a -> x, y, z, axis=0", 1, '"a" is F32 [2, 2], whose axis 0 does not cut into 3'),
        ("a -> x, y, axis=2", 1, '"a" is F32 [2, 2], which has no axis 2'),
        ("a, w^T -> c, axis=1", 4, '"w"^T is F32 [3, 2], but "a" is F32 [2, 2]'),
        ("a, n -> c, axis=1", 4, '"n" is I64 [2, 2], but "a" is F32 [2, 2]'),
        ("n -> c, dtype='float32'", 1, '"n" is I64 [2, 2], and only'),
        ("a, b, w -> c, fused_qkv, num_heads=3", 9, "fused q, k and v need num_heads and"),
    ],
)
def test_an_error_gives_the_statement_the_column_and_the_shapes(
    tmp_path, statement, column, problem
):
    more = {"w": np.zeros((2, 3), np.float32), "n": np.zeros((2, 2), np.int64), "e.08": AB["a"]}
    config = write_config(tmp_path, ["b -> b", statement])
    message = refusal(save(tmp_path / "source", AB | more), config)
    assert f"{config}: aoa_statements[1], column {column}: {problem}" in message
    assert message.replace("\\'", "'").endswith(f', in "{statement}"\n')


@pytest.mark.parametrize(
    ("statements", "problem"),
    [
        (["a -> p[0:99999999999999999999], axis=0"], "expected a number from 0 to 65536"),
        (["a -> p*[0:65536], axis=0, count=65536"], "expands past the limit"),
        (["a, a -> a, axis=0"] * 64, "expands past the limit"),
        (["a->a " * 300_000], 'expands past the limit of 4194304 names and pieces, in "a->a'),
        (["none, none -> none, axis=0"] * 64, "too large"),
    ],
)
def test_expansion_is_bounded(tmp_path, statements, problem):
    source = save(tmp_path / "source", AB | {"none": np.zeros((1, 0), np.float32)})
    assert problem in refusal(source, write_config(tmp_path, statements))


def test_configs_are_read_as_editors_save_them(tmp_path):
    source, config = save(tmp_path / "source", AB), tmp_path / "mapping"
    text = "# fusé\n\n  a,\n\tb -> c,  # both\n axis=0\n"
    as_json = json.dumps({"aoa_statements": ["a, b -> c, axis=0"]}, indent=2)
    for content in (text, as_json):
        for ending in ("\n", "\r\n", "\r"):
            config.write_text(content, encoding="utf-8-sig", newline=ending)
            assert_same(load(converted(source, config)), {"c": np.vstack([AB["a"], AB["b"]])})
        config.write_text(content, encoding="utf-16")
        assert "save it as UTF-8" in refusal(source, config)
    config.write_text(text + "c → d", newline="\r\n")
    assert "line 6, column 3: a character that is not ASCII" in refusal(source, config)
    config.write_text('{"statements": []}')
    assert "aoa_statements is not given" in refusal(source, config)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a -> x,\nb -> y", 'line 1, column 7: this comma joins two statements, in "a -> x,"'),
        ("a -> x, axis=0,\nb -> y", "line 1, column 15: no attribute follows this comma"),
        ('{"aoa_statements": [], "aoa_config_reversed": true}', 'key "aoa_config_reversed"'),
        ("a -> __metadata__", 'safetensors reserves "__metadata__"'),
    ],
)
def test_a_slip_in_a_config_is_named(tmp_path, text, problem):
    (tmp_path / "mapping").write_text(text)
    assert problem in refusal(save(tmp_path / "source", AB), tmp_path / "mapping")


def test_a_dry_run_lists_the_result_and_writes_nothing(tmp_path):
    config = write_config(tmp_path, ["a, b -> c, axis=1"])
    done = convert(save(tmp_path / "source", AB), config, "--dry-run")
    assert done.stdout.startswith("c  F32 [2, 4]  from a, b\nwould write 1 tensors, 32 bytes")
    assert not list(done.folder.parent.iterdir())


def test_a_write_that_fails_leaves_nothing_and_nothing_is_overwritten(tmp_path):
    source = save(tmp_path / "source", {"a": np.zeros(1 << 16, np.float32)})
    config = write_config(tmp_path, ["a -> b"])

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    assert "File too large" in refusal(source, config, preexec_fn=limit)
    command = [BIN / "lockstep", "convert", source, source, "--aoa-config", config]
    assert b"is in the way" in subprocess.run(command, capture_output=True).stderr
    assert list(load(source)) == ["a"]

    (empty := tmp_path / "empty").mkdir()
    for command[3] in (empty, empty / "new/folder"):
        assert b"too large" in subprocess.run(command, capture_output=True, preexec_fn=limit).stderr
        assert not list(empty.iterdir())


def test_an_empty_destination_is_filled_and_not_replaced(tmp_path):
    source, config = save(tmp_path / "source", AB), write_config(tmp_path, ["a -> a"])
    (source / "config.json").write_text("{}")
    (empty := tmp_path / "empty").mkdir(mode=0o700)
    before = empty.stat()
    subprocess.run(
        [BIN / "lockstep", "convert", source, ".", "--aoa-config", config], cwd=empty, check=True
    )
    assert (empty.stat().st_ino, empty.stat().st_mode) == (before.st_ino, before.st_mode)
    assert sorted(os.listdir(empty)) == ["config.json", "model.safetensors"]
    assert_same(load(empty), AB)


def test_safetensors_in_the_wrong_place_are_recognised(tmp_path):
    source, config = save(tmp_path / "source", AB), write_config(tmp_path, ["a -> c"])
    file = (source / "model.safetensors").rename(tmp_path / "model.safetensors")
    assert "is a file; give a folder" in refusal(file, config)
    file.rename(source / "0_0.distcp")
    assert '"0_0.distcp" holds safetensors' in refusal(source, config)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    source, config = save(tmp_path / "source", AB), write_config(tmp_path, ["a -> c"])
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as output:
        command = [BIN / "lockstep", "convert", source, tmp_path / "new", "--aoa-config", config]
        subprocess.run(command, stderr=terminal, check=True)
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while more := output.read(4096):
                shown += more
    assert b"[" + b"#" * 15 + b" " * 15 + b"]" in shown
    assert b"[" + b"#" * 30 + b"]" in shown


@pytest.mark.parametrize(
    "name", ["0_0.distcp", "pytorch_model.bin", "model_state.pdparams", "model.safetensors"]
)
def test_pickles_are_refused_with_the_way_out(tmp_path, name):
    folder = tmp_path / "source"
    folder.mkdir()
    (folder / name).write_bytes(pickle.dumps(AB))
    for source in (folder, folder / name):
        message = refusal(source, write_config(tmp_path, ["a -> c"]))
        assert f'pickle checkpoints such as "{name}" are not read; export safetensors' in message


def test_a_variable_comes_from_the_text_config_of_a_multimodal_model(tmp_path):
    source = save(tmp_path / "source", QKV)
    text = {"num_attention_heads": 8, "num_key_value_heads": 4}
    (source / "config.json").write_text(json.dumps({"text_config": text}))
    heads = "num_heads=$num_attention_heads, num_key_value_groups=$num_key_value_heads, axis=0"
    config = write_config(tmp_path, [f"q, k, v -> f, fused_qkv, {heads}"])
    assert_same(load(converted(source, config)), BY_GROUP)
