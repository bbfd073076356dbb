import json
import sys
from pathlib import Path

import pytest

from pto_inductor import cli, trial_run

GUIDES = Path(__file__).parents[2] / "shared" / "guides" / "programs"
SCRIPT = """\
import json
import sys
import pypto_pro.language as pl
import torch
import torch_npu

@pl.jit()
def kernel(out: pl.Tensor[[1], pl.DT_INT64], n: pl.DT_INT64):
    with pl.section_vector():
        # 中文注释
        out[0] = n * 2

out = torch.zeros(1, dtype=torch.int64, device="npu:0")
kernel[None, 1](out, int(sys.argv[1]))
torch.npu.synchronize()
print("result", out.item(), *sys.argv[2:])
"""


def run(tmp_path, contents, *arguments, options=()):
    path = tmp_path / "脚 本.py"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return cli.main(["run", *options, str(path), *arguments])


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("name", ["add_tail", "matmul", "matmul_softmax", "matmul_softmax_vf"])
def test_a_guide_program_runs_unchanged(name, target, capsys):
    if not GUIDES.is_dir():
        pytest.skip("the vendor's guide programs are not next to this checkout")
    assert cli.main(["run", "--target", target, "--report", str(GUIDES / f"{name}.py")]) == 0
    report = capsys.readouterr().err
    assert f"{name}_kernel" in report and "ran on sim" not in report


@pytest.mark.parametrize(
    "contents",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode(),
        SCRIPT.replace("    ", "\t").rstrip().encode(),
        ("# -*- coding: gbk -*-\n" + SCRIPT).encode("gbk"),
        SCRIPT.replace("\n@pl", "\f\n@pl").replace("注释", "\u2028").encode(),
    ],
    ids=["clean", "bom_crlf", "cr", "tabs", "gbk", "odd_line_breaks"],
)
def test_a_script_as_people_save_it(tmp_path, capsys, contents):
    assert run(tmp_path, contents, "21", "--report", "-m") == 0
    assert capsys.readouterr().out == "result 42 --report -m\n"


@pytest.mark.parametrize(("encoding", "cause"), [("gbk", "not UTF-8"), ("utf-16", "UTF-16")])
def test_a_script_in_an_undeclared_encoding_names_the_cause(tmp_path, capsys, encoding, cause):
    with pytest.raises(SystemExit):
        run(tmp_path, SCRIPT.encode(encoding), "1")
    assert cause in capsys.readouterr().err


def test_a_kernel_error_shows_only_the_users_lines(tmp_path, capsys):
    assert run(tmp_path, SCRIPT.replace("n * 2", "n ** 2"), "1") == 1
    error = capsys.readouterr().err
    assert "out[0] = n ** 2" in error and "kernel[None, 1]" in error
    assert [line for line in error.splitlines() if "File " in line and "脚 本.py" not in line] == []


def test_the_checker_can_be_turned_off_and_a_run_drawn(tmp_path, capsys):
    tile = (
        "pl.make_tile(pl.TileType(shape=[1, 8], dtype=pl.DT_INT64, target_memory=pl.MemorySpace.Vec), addr=0)"
    )
    unwritten = SCRIPT.replace("out[0] = n * 2", f"out[0] = pl.getval({tile}, 0)")
    assert run(tmp_path, unwritten, "1") == 1
    assert "UninitializedError" in capsys.readouterr().err
    plot, trace = tmp_path / "run.png", tmp_path / "run.json"
    assert (
        run(tmp_path, unwritten, "1", options=["--no-check", "--plot", str(plot), "--trace", str(trace)]) == 0
    )
    assert plot.read_bytes().startswith(b"\x89PNG") and json.loads(trace.read_text())["traceEvents"]


def test_a_module_and_its_exit_status(tmp_path, monkeypatch, capsys):
    (tmp_path / "job.py").write_text(SCRIPT + "sys.exit(3)", encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    assert cli.main(["run", "-m", "job", "4", "--flag"]) == 3
    assert capsys.readouterr().out == "result 8 --flag\n"
    assert cli.main(["run", "-m", "absent"]) == 1
    assert "No module named absent" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "give a SCRIPT"),
        (["run", "absent.py"], "No such file"),
        (["run", "--target", "cpu", "--trace", "t.json", __file__], "need --target sim"),
    ],
)
def test_a_wrong_command(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def test_info_says_why_a_target_is_missing(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert cli.main(["info"]) == 0
    out = capsys.readouterr().out
    assert "sim: available" in out and "cpu: available" in out
    assert "npu: not available" in out and "torch_npu is not installed" in out


def test_without_a_device_the_check_runs_on_the_cpu_and_says_so(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    monkeypatch.setattr(trial_run, "CASES", trial_run.CASES[2:3])
    monkeypatch.chdir(tmp_path)
    assert cli.main(["info", "--check"]) == 0
    saved = json.loads((tmp_path / "pto-check.json").read_text())
    assert saved["target"] == "cpu" and "not installed" in saved["npu"]["not available"]
    assert saved["cases"][0]["status"] == "ok" and "measured on cpu" in capsys.readouterr().out
    assert cli.main(["info", "--check", "no folder/check.json"]) == 1
    assert "no folder" in capsys.readouterr().err


def test_the_cache_is_listed_and_cleared(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path / "cache"))
    assert run(tmp_path, SCRIPT.replace("n * 2", "n * 3141"), "1", options=["--target", "cpu"]) == 0
    cli.main(["cache", "list"])
    assert ".so" in capsys.readouterr().out
    cli.main(["cache", "clear"])
    cli.main(["cache", "list"])
    assert "\n0 entries" in capsys.readouterr().out
