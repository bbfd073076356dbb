import dataclasses
import json
from pathlib import Path

import pytest

from pto_inductor import cache
from pto_inductor.cli import main
from pto_inductor.options import Options
from pto_inductor.tuning import records

STORED = Path(__file__).parent / "record_format_1.json"
RECORD = records.Record.from_json(json.loads(STORED.read_text()), "the stored record")


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path / "cache"))


def path_of(record):
    return cache.root() / cache.RECORDS / record.key.file_name


def test_format_1_is_read_and_written_unchanged():
    records.save(RECORD)
    assert path_of(RECORD).name == "82dfbd0d8320559089ff8a73.json"
    assert path_of(RECORD).read_text() == STORED.read_text()
    assert Options.parse(None, records.find(RECORD.key).config).preload == 3


def test_a_record_from_sim_serves_on_a_device_of_that_chip_only():
    records.save(RECORD)
    assert records.find(dataclasses.replace(RECORD.key, target="npu")) == RECORD
    assert records.find(dataclasses.replace(RECORD.key, target="npu", machine="950DT_958x")) is None
    assert records.find(dataclasses.replace(RECORD.key, target="cpu")) is None


def test_export_clear_and_import(tmp_path, capsys):
    records.save(RECORD)
    assert main(["cache", "export", str(tmp_path / "记录.json")]) == main(["cache", "clear"]) == 0
    assert records.find(RECORD.key) == RECORD
    main(["cache", "clear", "--records"])
    assert records.find(RECORD.key) is None
    assert main(["cache", "import", str(tmp_path / "记录.json")]) == main(["cache", "list"]) == 0
    assert records.find(RECORD.key) == RECORD
    assert "attention on sim, batch<=32" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_record_saved_by_a_windows_editor(encoding):
    cache.write(
        cache.RECORDS, RECORD.key.file_name, STORED.read_text().replace("\n", "\r\n").encode(encoding)
    )
    assert records.find(RECORD.key) == RECORD


def test_an_unknown_format_is_refused_by_name_and_left_untouched(tmp_path, capsys):
    future = STORED.read_bytes().replace(b'"format": 1', b'"format": 7')
    path = cache.write(cache.RECORDS, RECORD.key.file_name, future)
    with pytest.warns(UserWarning, match=f"{path.name} is in format 7"):
        assert records.find(RECORD.key) is None
    records.save(RECORD)
    assert main(["cache", "import", str(STORED)]) == main(["cache", "import", str(path)]) == 1
    assert "format 7" in capsys.readouterr().err
    assert path.read_bytes() == future


def test_a_damaged_record_is_a_miss_and_is_replaced():
    cache.write(cache.RECORDS, RECORD.key.file_name, STORED.read_bytes()[:90])
    with pytest.warns(UserWarning, match="is not JSON"):
        assert records.find(RECORD.key) is None
    records.save(RECORD)
    assert records.find(RECORD.key) == RECORD


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ("[]", "has no 'format'"),
        (json.dumps({"format": 1, "records": [RECORD.to_json(), {"format": 1}]}), "'kernel' is missing"),
    ],
)
def test_a_bad_file_imports_nothing(text, message, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(text)
    assert main(["cache", "import", str(tmp_path / "bad.json")]) == 1
    assert message in capsys.readouterr().err
    assert records.stored() == []
