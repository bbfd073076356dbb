"""The `pto` command."""

from __future__ import annotations

import argparse
import atexit
import codecs
import contextlib
import importlib.util
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from unittest import mock

from pto_inductor import cache, chip, findings
from pto_inductor.errors import KernelError
from pto_inductor.tuning import records


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with contextlib.ExitStack() as cleanup:
        # As a command, undo nothing until the script's own threads and exit handlers have finished.
        options.cleanup = cleanup if arguments is not None else contextlib.ExitStack()
        atexit.register(options.cleanup.close)
        return options.command(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pto", description="Run and inspect PyPTO Pro kernels without a device."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a script written for the vendor's pypto_pro and torch_npu")
    run.add_argument("--target", choices=("sim", "cpu"), help="where its kernels run (default: sim)")
    run.add_argument(
        "--no-check", action="store_true", help="on sim, do not look for races or unwritten data"
    )
    run.add_argument(
        "--keep-going",
        action="store_true",
        help="run on past the checker's findings, and list them at the end",
    )
    run.add_argument(
        "--ignore",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="WHAT",
        help=f"leave out findings: a kind ({', '.join(findings.KINDS)}), [FILE:]LINE, or KIND@[FILE:]LINE",
    )
    run.add_argument(
        "--blocks",
        type=_block_numbers,
        metavar="N,A-B",
        help="check only these blocks; the others run unchecked",
    )
    run.add_argument(
        "--chip",
        choices=tuple(chip.CHIPS),
        default=chip.DEFAULT_CHIP,
        metavar="NAME",
        help=f"the chip to stand in for: {', '.join(chip.CHIPS)} (default: the first)",
    )
    run.add_argument("--full-ub", action="store_true", help="let tiles take 256 KiB of UB, not only 248")
    run.add_argument(
        "--language",
        choices=("later", "snapshot"),
        help="read kernels as today's PyPTO does (the default), or as its August 2026 snapshot",
    )
    run.add_argument("--report", action="store_true", help="print each kernel's launches and modelled time")
    run.add_argument("--map", action="store_true", help="print each kernel's buffers, with their tiles")
    run.add_argument("--profile", action="store_true", help="print modelled time and waits by source line")
    run.add_argument("--trace", metavar="F", help="save the modelled timeline for Perfetto")
    run.add_argument("--plot", metavar="F", help="save the modelled timeline as a picture")
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")
    run.set_defaults(command=_run, fail=run.error)

    info = commands.add_parser("info", help="show which targets work here, and why not")
    info.add_argument(
        "--check",
        nargs="?",
        const=Path("pto-check.json"),
        type=Path,
        metavar="F",
        help="build, check and time a kernel of each kind, and save the results in F (pto-check.json)",
    )
    info.set_defaults(command=_info)

    actions = commands.add_parser("cache", help="manage compiled kernels and tuning records").add_subparsers(
        required=True, metavar="ACTION"
    )
    actions.add_parser("list", help="list the entries").set_defaults(command=_list_cache)
    clear = actions.add_parser("clear", help="delete compiled kernels")
    clear.add_argument("--records", action="store_true", help="delete the tuning records too")
    clear.set_defaults(command=_clear_cache)
    for name, summary, command in (
        ("export", "write all tuning records to a file", _export_records),
        ("import", "add the tuning records of a file", _import_records),
    ):
        action = actions.add_parser(name, help=summary)
        action.add_argument("file", metavar="F", type=Path)
        action.set_defaults(command=command)
    return parser


def _block_numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        if not match or not (chosen := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise argparse.ArgumentTypeError(f"{part!r} is neither a block's number nor a range such as 4-7")
        numbers += chosen
    return numbers


def _run(options: argparse.Namespace) -> int:
    from pto_inductor import compat, report
    from pto_inductor.ir import revisions
    from pto_inductor.targets import settings as target_settings

    command = (options.module or []) + options.script
    if not command:
        options.fail("give a SCRIPT, or -m MODULE")
    if not options.module and (problem := _unreadable(Path(command[0]))):
        options.fail(f"cannot read {command[0]}: {problem}")
    target = options.target or ("cpu" if os.environ.get("PTO_TARGET") == "cpu" else "sim")
    if target != "sim" and (options.trace or options.plot or options.profile):
        options.fail("--profile, --trace and --plot show modelled time, so they need --target sim")
    checks = target == "sim" and not options.no_check
    if not checks and (options.keep_going or options.ignore or options.blocks):
        options.fail("--keep-going, --ignore and --blocks need the checker: --target sim, without --no-check")
    try:
        found = findings.Findings(options.keep_going, options.ignore, options.blocks)
    except ValueError as error:
        options.fail(str(error))
    if options.full_ub:
        options.cleanup.enter_context(mock.patch.dict(os.environ, PTO_FULL_UB="1"))
    if options.language:
        options.cleanup.enter_context(mock.patch.dict(os.environ, PTO_LANGUAGE=options.language))
    try:
        revisions.chosen()
    except ValueError as error:
        options.fail(str(error))
    settings = target_settings.Settings(target, options.chip, check=not options.no_check)
    wants_report = options.report or options.map or options.profile or options.trace or options.plot
    options.cleanup.enter_context(compat.stand_ins(settings))
    with (
        target_settings.use(settings),
        findings.use(found) if checks else contextlib.nullcontext(),
        report.explain() if wants_report else contextlib.nullcontext(report.Report()) as launches,
    ):
        status = _execute(command, as_module=bool(options.module))
    if options.keep_going and (found or not status):  # "found nothing" would belie a deadlock just above
        print(found, file=sys.stderr)
        status = status or int(bool(found.errors))
    if options.report:
        print(launches, file=sys.stderr)
    try:
        for kernel in launches.kernels:
            if options.map:
                print(f"\nBuffers of {kernel.name}\n\n{kernel.buffer_map}", file=sys.stderr)
            if options.profile and kernel.profile is not None:
                print(f"\nProfile of {kernel.name}: {kernel.profile}", file=sys.stderr)
        if options.trace:
            launches.save_trace(options.trace)
        if options.plot:
            launches.save_plot(options.plot)
    except (KernelError, OSError, ImportError) as error:
        print(f"pto run: {error}", file=sys.stderr)
        return status or 1
    return status


def _unreadable(script: Path) -> str | None:
    """Why a script's text cannot be read, if it cannot."""
    try:
        data = script.read_bytes()
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "it is saved as UTF-16, which Python cannot run. Save it as UTF-8"
        importlib.util.decode_source(data)
    except OSError as error:
        return error.strerror
    except (SyntaxError, UnicodeDecodeError):
        return (
            "it is not UTF-8, nor what a coding line says. Save it as UTF-8, or start it with `# coding: gbk`"
        )
    return None


def _execute(command: list[str], *, as_module: bool) -> int:
    """Runs a script as `python` would, and returns its exit status."""
    saved = sys.argv, sys.path
    sys.argv = command
    sys.path = [os.getcwd() if as_module else str(Path(command[0]).resolve().parent), *sys.path]
    try:
        if as_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
        return request.code if isinstance(request.code, int) else int(request.code is not None)
    except KeyboardInterrupt:
        print("pto run: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        _print_error(error)
        return 1
    finally:
        sys.argv, sys.path = saved
    return 0


def _print_error(error: Exception) -> None:
    """A traceback of the user's frames. Ours stay only for an error that we did not raise on purpose."""
    described = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parent) + os.sep
    frames = [
        frame
        for frame in described.stack
        if frame.filename not in (__file__, "<frozen runpy>", runpy.__file__)
    ]
    if isinstance(error, KernelError):
        frames = [frame for frame in frames if not frame.filename.startswith(ours)]
    described.stack = traceback.StackSummary.from_list(frames)
    print("".join(described.format()), end="", file=sys.stderr)


def _info(options: argparse.Namespace) -> int:
    import torch

    from pto_inductor.targets import cpu, npu
    from pto_inductor.targets.settings import Unsupported

    print(
        f"pto_inductor {metadata.version('pto_inductor')}, torch {torch.__version__}, cache in {cache.root()}"
    )
    print(f"sim: available\n  chip: Ascend {chip.DEFAULT_CHIP}, unless the option `chip` names another")
    found: dict[str, dict[str, str]] = {}
    for name, target in (("cpu", cpu), ("npu", npu)):
        try:
            facts = found[name] = target.describe()
        except (KernelError, Unsupported) as error:
            found[name] = {"not available": str(error)}
            print(f"{name}: not available\n  {error}")
        else:
            print(f"{name}: available", *(f"  {key}: {value}" for key, value in facts.items()), sep="\n")
    if not options.check:
        return 0

    from pto_inductor import trial_run

    try:
        return int(
            not trial_run.run(options.check, "cpu" if "not available" in found["npu"] else "npu", found)
        )
    except OSError as error:
        print(f"pto info --check: {error}", file=sys.stderr)
        return 1


def _totals(entries: Sequence[cache.Entry]) -> str:
    return f"{len(entries)} entries ({sum(entry.bytes for entry in entries):,} bytes)"


def _list_cache(options: argparse.Namespace) -> int:
    entries = cache.entries()
    tuned = dict(records.stored())
    for entry in entries:
        print(f"{entry.kind:<10} {entry.bytes:>12,}  {entry.path.name}  {tuned.get(entry.path, '')}".rstrip())
    print(f"{_totals(entries)} in {cache.root()}")
    return 0


def _clear_cache(options: argparse.Namespace) -> int:
    deleted = cache.clear(records=options.records)
    print(f"Deleted {_totals(deleted)} from {cache.root()}")
    return 0


def _export_records(options: argparse.Namespace) -> int:
    try:
        count, refused = records.export_to(options.file)
    except OSError as error:
        print(f"pto cache export: {error}", file=sys.stderr)
        return 1
    for reason in refused:
        print(f"pto cache export: left out: {reason}", file=sys.stderr)
    print(f"Exported {count} tuning records to {options.file}")
    return 0


def _import_records(options: argparse.Namespace) -> int:
    try:
        print(f"Imported {records.import_from(options.file)} tuning records from {options.file}")
    except (OSError, records.RecordError) as error:
        print(f"pto cache import: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
