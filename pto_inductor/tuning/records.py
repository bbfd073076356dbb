"""Tuning records: one readable JSON file for each kernel, size bucket, target and machine."""

from __future__ import annotations

import dataclasses
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pto_inductor import cache
from pto_inductor.targets.cpu import processor
from pto_inductor.targets.settings import Settings

FORMAT = 1
_UNMATCHED = "made by pto_inductor 0.1, whose keys no kernel has now; pass it as `options=` to use it"


class RecordError(ValueError):
    """A file is not a tuning record that this release can read."""


@dataclass(frozen=True)
class Key:
    kernel: str
    digest: str  # of what the kernel computes, and of the choices that were open
    bucket: str
    target: str
    machine: str

    @classmethod
    def here(cls, kernel: str, description: str, bucket: str, settings: Settings) -> Key:
        machine = processor.description() if settings.target == "cpu" else settings.chip
        return cls(kernel, cache.digest(description), bucket, settings.target, machine)

    @property
    def file_name(self) -> str:
        return cache.digest(*dataclasses.astuple(self)) + ".json"


@dataclass(frozen=True)
class Record:
    key: Key
    config: dict[str, Any]
    microseconds: float

    @property
    def is_unmatched(self) -> bool:
        """Whether it is for a generated kernel, under a key that only pto_inductor 0.1 can make."""
        return self.key.bucket.startswith("batch<=") and " k<=[" in self.key.bucket

    def __str__(self) -> str:
        note = f" ({_UNMATCHED})" * self.is_unmatched
        return f"{self.key.kernel} on {self.key.target}, {self.key.bucket}: {json.dumps(self.config)}{note}"

    def to_json(self) -> dict[str, Any]:
        time = "modelled_us" if self.key.target == "sim" else "measured_us"
        return {
            "format": FORMAT,
            **dataclasses.asdict(self.key),
            "config": self.config,
            time: self.microseconds,
        }

    @classmethod
    def from_json(cls, fields: Any, origin: str) -> Record:
        _check_format(fields, origin)
        time = "modelled_us" if fields.get("target") == "sim" else "measured_us"
        names = [field.name for field in dataclasses.fields(Key)]
        kinds: dict[str, Any] = {**dict.fromkeys(names, str), "config": dict, time: int | float}
        for name, kind in kinds.items():
            if not isinstance(fields.get(name), kind):
                raise RecordError(
                    f"{origin} has a tuning record whose {name!r} is missing or of the wrong type"
                )
        return cls(Key(*(fields[name] for name in names)), fields["config"], fields[time])


def find(key: Key) -> Record | None:
    """On a device with no record of its own, one that was tuned on the simulator of that chip serves."""
    keys = [key, dataclasses.replace(key, target="sim")] if key.target == "npu" else [key]
    for each in keys:
        try:
            record = _stored(each.file_name)
        except RecordError as error:
            warnings.warn(f"{error}. The kernel is tuned again.", stacklevel=1)
            continue
        if record:
            return record
    return None


def warn_of_unmatched(key: Key) -> None:
    """Says so before a kernel is tuned, if a record that cannot serve it may have been made for it."""
    found = [each for _, each in stored() if isinstance(each, Record) and each.is_unmatched]
    if found := [each for each in found if each.key.machine == key.machine]:
        warnings.warn(
            f"{len(found)} tuning record(s) for this machine were made by pto_inductor 0.1, and cannot be "
            "matched to its kernels, so those are tuned again. `pto cache list` still shows their options.",
            stacklevel=1,
        )


def save(record: Record) -> None:
    """A record of another format stays untouched; a damaged one is replaced."""
    if not _is_foreign(record.key.file_name):
        cache.write(cache.RECORDS, record.key.file_name, _to_bytes(record.to_json()))


def stored() -> list[tuple[Path, Record | RecordError]]:
    found: list[tuple[Path, Record | RecordError]] = []
    for path in (entry.path for entry in cache.entries() if entry.kind == cache.RECORDS):
        try:
            found.append((path, Record.from_json(_parse(path.read_bytes(), str(path)), str(path))))
        except RecordError as error:
            found.append((path, error))
    return found


def export_to(path: Path) -> tuple[int, list[RecordError]]:
    """Returns how many records were written, and why others were not."""
    found = [each for _, each in stored()]
    records = [each.to_json() for each in found if isinstance(each, Record)]
    path.write_bytes(_to_bytes({"format": FORMAT, "records": records}))
    return len(records), [each for each in found if isinstance(each, RecordError)]


def import_from(path: Path) -> int:
    """Takes an export or a single record, whole or not at all."""
    fields = _parse(path.read_bytes(), str(path))
    _check_format(fields, str(path))
    listed = fields.get("records", [fields])
    if not isinstance(listed, list):
        raise RecordError(f"{path} has 'records' that are not a list")
    records = [Record.from_json(each, str(path)) for each in listed]
    for record in records:
        if _is_foreign(record.key.file_name):
            raise RecordError(f"{path} would replace {record.key.file_name}, which is in another format")
    for record in records:
        save(record)
    return len(records)


def _stored(name: str) -> Record | None:
    data, origin = cache.read(cache.RECORDS, name), str(cache.root() / cache.RECORDS / name)
    return None if data is None else Record.from_json(_parse(data, origin), origin)


def _is_foreign(name: str) -> bool:
    try:
        fields = _parse(cache.read(cache.RECORDS, name) or b"", name)
    except RecordError:
        return False
    return isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT


def _parse(data: bytes, origin: str) -> Any:
    try:
        return json.loads(data)  # from bytes it knows a byte-order mark and UTF-16, as Windows editors save
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{origin} is not JSON in UTF-8 or UTF-16: {error}") from None


def _check_format(fields: Any, origin: str) -> None:
    if not isinstance(fields, dict) or "format" not in fields:
        raise RecordError(f"{origin} is not a tuning record: it has no 'format'")
    if fields["format"] != FORMAT:
        raise RecordError(
            f"{origin} is in format {fields['format']!r}, and this release reads format {FORMAT}"
        )


def _to_bytes(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, indent=2) + "\n").encode()
