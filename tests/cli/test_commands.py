import json

import pytest

import pykvweb as kv
from pykvweb.cli.main import main


def test_plan_prints_what_the_library_plans(capsys):
    expected = kv.plan(q_heads=8, kv_heads=4, head_dim=512, capacity=4096, format=("q8", "q4"), layout=kv.Paged())
    flags = "plan --q-heads 8 --kv-heads 4 --head-dim 512 --capacity 4096 --format q8,q4 --layout paged".split()  # noqa: SIM905
    assert main(flags) == 0
    assert capsys.readouterr().out == expected.explain() + "\n"
    assert main([*flags, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["route"], document["cache_bytes"]) == ("decode-baseline", expected.cache_bytes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "--format", "q5"], "unknown format 'q5'"),
        (["generate", "--model", "./no/such/folder"], "not a folder"),
        (["generate", "--max-tokens", "-1"], "--max-tokens is -1"),
        (["bench", "--q-heads", "7"], "7 query heads"),
        (["plan", "--head-dim", "4096"], "head size 4096"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, cause):
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert not printed.out
    assert len(printed.err.splitlines()) == 1
    assert cause in printed.err


def test_a_wrong_browser_is_named(capsys, monkeypatch):
    monkeypatch.setenv("PYKVWEB_CHROME", "/no/such/chrome")
    assert main(["bench", "--no-peer"]) == 1
    assert "PYKVWEB_CHROME is '/no/such/chrome'" in capsys.readouterr().err
