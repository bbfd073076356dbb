"""Writes a grouped graph out as one straight-line Python function that launches kernels and calls ATen.

Nothing of the user's reaches the source as text: variables are numbered, and all else is passed as an object.
"""

from __future__ import annotations

import logging
import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from pto_inductor import report
from pto_inductor.lowering.graph import Graph
from pto_inductor.lowering.nodes import (
    IN_PLACE,
    SYMBOLIC,
    base_of,
    has_effect,
    is_alias,
    is_allocation,
    is_size_query,
    op_name,
    owner_of,
    source_line,
    writes_to,
)
from pto_inductor.lowering.sizes import Size, contiguous_strides
from pto_inductor.lowering.values import Opaque, Store, Value
from pto_inductor.options import Options
from pto_inductor.runtime import reporting, support
from pto_inductor.runtime.arithmetic import FEW, arithmetic_of
from pto_inductor.runtime.failures import Failures, Unfused
from pto_inductor.runtime.launcher import Launcher
from pto_inductor.runtime.replay import SPARE_BYTES, Replay
from pto_inductor.runtime.sites import ArithmeticSite, LaunchSite
from pto_inductor.runtime.statements import Statements
from pto_inductor.scheduler.form import Axis, Form
from pto_inductor.scheduler.recognition.fusion import (
    Argument,
    Fusion,
    Grouping,
    Result,
    Window,
    kernel_position,
)
from pto_inductor.torch_private import PythonPrinter, as_strided_from, quickest_call, reinterpret_tensor

log = logging.getLogger(__name__)
_OTHER_STRIDES = "a tensor has other strides than were traced"
_Shared = tuple[Form, frozenset[Axis]]


def write_wrapper(
    grouping: Grouping, options: Options, failures: Failures, is_backward: bool
) -> Callable[[list[Any]], Any]:
    """The compiled graph. It takes its inputs as a list, which it empties so that they can be freed early."""
    writer = _Writer(grouping, options, failures, is_backward)
    source = writer.write()
    log.debug("The compiled graph:\n%s", source)
    code = compile(source, "<pto_inductor graph>", "exec")
    # While a report is open, the same code runs with stand-ins that record each step.
    recording: dict[str, Any] = writer.namespace | writer.stand_ins | {"is_recording": lambda: False}
    exec(code, recording)

    def run_recorded(inputs: list[Any]) -> Any:
        reporting.record_target(options, inputs)
        return recording["run"](inputs)

    writer.namespace["run_recorded"] = run_recorded
    exec(code, writer.namespace)
    return writer.namespace["run"]


@dataclass(frozen=True)
class Origin:
    """Where a symbol's value comes from: a node that is a number, or a size or stride of one."""

    node: fx.Node
    method: str | None = None
    dim: int | None = None


def find_symbols(graph: Graph) -> dict[sympy.Symbol, Origin]:
    from_numbers: dict[Any, Origin] = {}
    from_tensors: dict[Any, Origin] = {}
    for node in graph.position:
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) and not is_size_query(node):
            from_numbers.setdefault(graph.traced_size(example), Origin(node))
        elif node.op == "placeholder" and isinstance(example, torch.Tensor):
            layout = (
                {"size": example.shape, "stride": example.stride()} if example.layout == torch.strided else {}
            )
            for method, sizes in layout.items():
                for dim, size in enumerate(sizes):
                    from_tensors.setdefault(graph.traced_size(size), Origin(node, method, dim))
    given = {symbol: origin for symbol, origin in from_numbers.items() if origin.node.op == "placeholder"}
    found = from_numbers | from_tensors | given
    return {symbol: origin for symbol, origin in found.items() if isinstance(symbol, sympy.Symbol)}


class _Writer:
    def __init__(self, grouping: Grouping, options: Options, failures: Failures, is_backward: bool) -> None:
        self.grouping, self.graph, self.options = grouping, grouping.graph, options
        self.failures, self.is_backward = failures, is_backward
        self.can_restart = not is_backward  # until something is written that must not run twice
        examples = (node.meta.get("val") for node in self.graph.position)
        devices = {each.device.type for each in examples if isinstance(each, torch.Tensor)}
        on_npu, self.has_device = "npu" in devices, bool(devices - {"cpu"})
        self.namespace: dict[str, Any] = {
            "math": math,
            "torch": torch,
            # Only torch_npu's own views know what to do with a tensor in one of its formats.
            "window": as_strided_from if on_npu else reinterpret_tensor,
            "is_recording": report.is_recording,
            "support": support,
        }
        self.stand_ins: dict[str, Any] = {}
        self.statements = Statements(failures)
        self.variables: dict[fx.Node | Argument, str] = {}
        self.temporaries: set[str] = set()
        self.begun: set[fx.Node | Fusion] = set()
        self.checked: set[fx.Node] = set()  # the tensors that are known to have the traced strides
        self.input_strides: dict[int, Any] = {}  # those of them that are tested together, by their places
        self.changes_inputs = False
        self.launchers: dict[_Shared, Launcher] = {}
        self.origins: dict[_Shared, dict[str, None]] = {}  # the user's lines that each computes
        for fusion in dict.fromkeys(grouping.kernels.values()):
            lines = (source_line(node) for node in fusion.nodes if not is_alias(node))
            self.origins.setdefault(_shared_by(fusion), {}).update(
                dict.fromkeys(map(os.path.basename, filter(None, lines)))
            )
        inputs = (node for node in self.graph.position if node.op == "placeholder")
        self.places = {node: place for place, node in enumerate(inputs)}
        self.symbols = find_symbols(self.graph)
        self.bound_symbols: set[sympy.Symbol] = set()

    def write(self) -> str:
        nodes = list(self.graph.position)
        inputs = list(map(self._name, self.places))
        self.statements.add(f"[{', '.join(inputs)}] = inputs\ninputs.clear()")
        kernels: dict[int, list[Fusion]] = {}
        for kernel in dict.fromkeys(self.grouping.kernels.values()):
            kernels.setdefault(kernel_position(kernel, self.graph), []).append(kernel)
        for position, node in enumerate(nodes[:-1]):
            for kernel in kernels.get(position, ()):
                self._launch(kernel)
            if node in self.grouping.unfused:
                self._refer(node)
        bases = Counter(map(base_of, nodes[-1].all_input_nodes))
        returned = {
            node: self._returned(node, bases[base_of(node)] > 1) for node in nodes[-1].all_input_nodes
        }
        head = ["if is_recording(): return run_recorded(inputs)"]
        if self.input_strides:
            head.append(
                f"as_traced = {self._constant(support.StrideTest(self.input_strides), 'test')}(inputs)"
            )
        if self.changes_inputs:
            head.append("moved = []")
            self.statements.add(
                f"for pair in moved: {self._copier(support.put_back, _OTHER_STRIDES, None)}(*pair)"
            )
        self.statements.add(f"return {self._literal(nodes[-1].args[0], returned.__getitem__)}")
        lines = head + self.statements.lines(self.temporaries, self._replay)
        return "def run(inputs):\n" + "".join(f"    {line}\n" for line in lines)

    def _replay(self, replay: Replay) -> str:
        return self._constant(replay, "replay", replay.decline)

    # Numbers and other constants.

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return str(size)
        for symbol in sorted(size.free_symbols - self.bound_symbols, key=str):
            origin = self.symbols[symbol]
            how = f".{origin.method}({origin.dim})" if origin.method else ""
            self.statements.add_query(f"{symbol} = {self._compute(origin.node)}{how}")
            self.bound_symbols.add(symbol)
        return PythonPrinter().doprint(size)

    def _sizes(self, sizes: Iterable[Size]) -> str:
        return _tuple(map(self._size, sizes))

    def _constant(self, constant: Any, label: str = "constant", stand_in: Any = None) -> str:
        name = f"{label}_{len(self.namespace)}"
        self.namespace[name] = constant
        if stand_in:
            self.stand_ins[name] = stand_in
        return name

    def _copier(self, function: Callable[..., Any], reason: str, node: fx.Node | None) -> str:
        return self._constant(function, function.__name__, reporting.reported_copy(function, reason, node))

    def _literal(self, argument: Any, refer: Callable[[fx.Node], str]) -> str:
        if isinstance(argument, fx.Node):
            return refer(argument)
        if isinstance(argument, list):
            return f"[{', '.join(self._literal(each, refer) for each in argument)}]"
        if type(argument) is tuple:
            return _tuple(self._literal(each, refer) for each in argument)
        if isinstance(argument, dict):
            items = (f"{self._constant(key)}: {self._literal(each, refer)}" for key, each in argument.items())
            return f"{{{', '.join(items)}}}"
        return (
            repr(argument) if argument is None or type(argument) in (int, bool) else self._constant(argument)
        )

    # Nodes.

    def _name(self, key: fx.Node | Argument | None = None) -> str:
        name = f"v{len(self.temporaries) + 1}"
        self.temporaries.add(name)
        if key is not None:
            self.variables[key] = name
        return name

    def _refer(self, node: fx.Node) -> str:
        """An expression for a node. What it needs is computed first; views and sizes are made in place."""
        if node in self.variables:
            return self.variables[node]
        example, value = node.meta.get("val"), self.graph.value_of.get(node)
        if isinstance(example, SYMBOLIC):
            size = self.graph.size(example)
            origins = [self.symbols.get(each) for each in getattr(size, "free_symbols", ())]
            if all(origin and origin.node.op == "placeholder" for origin in origins) and node.users:
                return self._size(size)
        if value is not None and not isinstance(value, Opaque) and is_alias(node):
            return self._window(Window(value, value.shape, value.strides))
        if value in self.grouping.kernels:
            self._launch(self.grouping.kernels[value])
            return self.variables[node]
        return self._compute(node)

    def _compute(self, node: fx.Node) -> str:
        """Runs a node as it stands."""
        if node in self.variables:
            return self.variables[node]
        if node.op == "get_attr":
            return self.variables.setdefault(
                node, self._constant(operator.attrgetter(str(node.target))(self.graph.module))
            )
        self._begin(node)
        if is_allocation(node):
            example, layout = node.meta["val"], self._layout(self.graph.value_of[node])
            kind = self._constant({"dtype": example.dtype, "device": example.device})
            self.statements.add(f"{self._name(node)} = torch.empty_strided({layout}, **{kind})")
            return self.variables[node]
        arguments = [self._literal(each, self._refer) for each in node.args]
        self._note_effect(node)
        if node.kwargs:
            arguments.append(f"**{self._literal(dict(node.kwargs), self._refer)}")
        function = quickest_call(node.target)
        reason = None if is_alias(node) else self.grouping.unfused.get(node)
        stand_in = reporting.reported_op(node, function, reason, self.has_device)
        callee = self._constant(function, _label(node), stand_in)
        is_tiny = getattr(node.target, "namespace", None) == "aten" and all(
            map(_is_tiny, (node, *node.all_input_nodes))
        )
        text = f"{self._name(node)} = {callee}({', '.join(arguments)})"
        site = self._arithmetic(node)
        if site and self._needs_test(node) and not has_effect(node):
            text += f"\n{self._stride_test(node)}"  # apart, it would stand between the site and a script
        self.statements.add_op(text, is_tiny, site)
        if has_effect(node):
            self.statements.note_tiny_write()
        return self.variables[node]

    def _arithmetic(self, node: fx.Node) -> ArithmeticSite | None:
        is_write = has_effect(node)
        # Torch counts a new version of each input that a graph changes, but only for a forward pass.
        found = None if is_write and self.is_backward else arithmetic_of(node, self.graph)
        if found is None:
            return None
        result = found.operands[-1]
        bases = [self._base(each) for each in found.operands[: None if is_write else -1]]
        starts: list[Any] = [start for _, start in bases] + [0] * (not is_write)
        if not all(type(start) is int for start in starts):
            return None
        names = tuple(self._as_traced(base) for base, _ in bases)
        layout: Any = result.shape, result.strides, result.dtype
        return ArithmeticSite(
            names, (self.variables[node],), None if is_write else layout, found.request(starts)
        )

    def _note_effect(self, node: fx.Node) -> None:
        """Writing the same entries of a cache again does no harm. A random draw counts as an effect."""
        is_harmless = op_name(node).startswith("_assert") or not has_effect(node)
        self.can_restart = self.can_restart and node.meta.get(IN_PLACE, is_harmless)
        if IN_PLACE in node.meta:  # a copy of an operand may be out of date
            self.variables = {key: name for key, name in self.variables.items() if isinstance(key, fx.Node)}

    def _begin(self, step: fx.Node | Fusion) -> None:
        if step in self.begun:
            raise AssertionError("two steps of the graph wait for each other")
        self.begun.add(step)

    def _base(self, value: Value) -> tuple[fx.Node, Size]:
        """The stored tensor that a value is a view of, and the value's offset from it."""
        node = value.node
        assert node is not None
        start = node.meta["val"].storage_offset()
        while is_alias(node) and not isinstance(self.graph.value_of.get(node), Opaque):
            node = node.all_input_nodes[0]
        return node, self.graph.size(start) - self.graph.size(node.meta["val"].storage_offset())

    def _window(self, window: Window) -> str:
        node, start = self._base(window.value)
        name, base, offset = self._as_traced(node), self.graph.value_of[node], start + window.offset
        if (window.shape, window.strides, offset) == (base.shape, base.strides, 0):
            return name
        return f"window({name}, {self._layout(window)}, {self._size(offset)})"

    def _as_traced(self, node: fx.Node) -> str:
        """The variable of a stored tensor, which then has its traced strides."""
        name = self._refer(node)
        if self._needs_test(node):
            strides = self.graph.value_of[node].strides
            is_fixed_input = node.op == "placeholder" and all(type(each) is int for each in strides)
            if is_fixed_input:
                self.input_strides[self.places[node]] = strides
            self.statements.add_query(self._stride_test(node), "not as_traced" if is_fixed_input else None)
        return name

    def _needs_test(self, node: fx.Node) -> bool:
        """A window trusts the traced strides, which an op's real result is not bound to have."""
        return node not in self.checked and bool(self.graph.value_of[node].shape) and node.op != "get_attr"

    def _stride_test(self, node: fx.Node) -> str:
        self.checked.add(node)
        name, strides = self.variables[node], self._sizes(self.graph.value_of[node].strides)
        is_changed = node.op == "placeholder" and _is_changed(node)
        self.changes_inputs |= is_changed
        restrided = self._copier(support.restrided, _OTHER_STRIDES, node)
        rest = f"{strides}, moved" if is_changed else strides
        return f"if {name}.stride() != {strides}: {name} = {restrided}({name}, {rest})"

    def _layout(self, tensor: Value | Window) -> str:
        return f"{self._sizes(tensor.shape)}, {self._sizes(tensor.strides)}"

    def _returned(self, node: fx.Node, shares_memory: bool) -> str:
        value = self.graph.value_of[node]
        if isinstance(value, Opaque) or not is_alias(node):
            return self._refer(node)
        base, offset = self._base(value)
        name = self._as_traced(base)
        if base.op == "placeholder" or shares_memory:
            # Only a true view shares its base's version, by which autograd sees a saved tensor change.
            start = f"{name}.storage_offset() + {self._size(offset)}"
            view = f"{name}.as_strided({self._layout(value)}, {start}).detach()"
        else:
            view = f"window({name}, {self._layout(value)}, {self._size(offset)})"
        variable = self._name()
        self.statements.add(f"{variable} = {view}")
        return variable

    # Kernels.

    def _argument(self, argument: Argument, kernel: Fusion) -> str:
        if argument.packed_shape is None:
            return self._window(argument.window)
        if argument not in self.variables:
            window, shape = self._window(argument.window), self._sizes(argument.packed_shape)
            reason = "a kernel cannot read this operand in its own layout or type"
            copier = self._copier(support.packed, reason, kernel.results[0].value.origin)
            packed = f"{copier}({window}, {self._constant(argument.dtype)}, {shape})"
            self.statements.add(f"{self._name(argument)} = {packed}")
        return self.variables[argument]

    def _scalar(self, scalar: Size | Value) -> str:
        if not isinstance(scalar, Value):
            return self._size(scalar)
        assert scalar.node is not None
        return f"{self._refer(scalar.node)}.item()"

    def _result(self, name: str, result: Result) -> str:
        layout = self._layout(result.value)
        if result.scatter is None:
            return f"{name} = window({name}, {layout}, 0)"
        reason = "a kernel cannot write this result in eager's layout"
        scattered = self._copier(support.scattered, reason, result.value.origin)
        return f"{name} = {scattered}({name}, {layout}, {self._layout(result.scatter)})"

    def _launch(self, kernel: Fusion) -> None:
        results = [each.value.node for each in kernel.results if each.value.node]
        if results[0] in self.variables:
            return
        self._begin(kernel)
        key = _shared_by(kernel)
        if key not in self.launchers:
            self.launchers[key] = Launcher(kernel.form, self.options, key[1], tuple(self.origins[key]))
        stand_in = reporting.reported_launcher(kernel, self.launchers[key])
        launcher = self._constant(self.launchers[key], f"launch_{kernel.form.name}", stand_in)
        arguments = [self._argument(each, kernel) for each in kernel.arguments]
        arguments += map(self._scalar, kernel.scalars)
        checks = [
            f"support.require_labels({self._refer(each.node)}, {self._size(each.classes)}, {each.ignored})"
            for each in kernel.labels
        ]
        unfused = Unfused(kernel, self.graph.module, self.failures, self.can_restart)
        originals = list(map(self._refer, unfused.inputs))
        names = [self._name(node) for node in results]
        self.checked.update(results)
        launch = f"{_tuple(names)} = {launcher}({', '.join(arguments)})"
        made = (
            each for each in zip(names, kernel.results, strict=True) if not isinstance(each[1].value, Store)
        )
        body = [*checks, launch, *(self._result(*each) for each in made)]
        self._note_effect(results[0])
        text = (
            "try:\n"
            + "".join(f"    {line}\n" for line in body)
            + "except Exception as error:\n"
            + f"    {_tuple(names)} = {self._constant(unfused, 'unfused')}(error, {', '.join(originals)})"
        )
        needs_python = checks or any(isinstance(each, Value) for each in kernel.scalars)
        bases = [self._base(each.window.value)[0] for each in kernel.arguments]
        device, *others = {each.meta["val"].device for each in (*results, *bases)}
        has_scripts = device.type in SPARE_BYTES and not others
        if not has_scripts or needs_python or any(each.scatter for each in kernel.results):
            self.statements.add(text)
            return
        self.statements.add_launch(text, self._site(kernel, device, names), set(map(str, self.bound_symbols)))
        targets = [output.target for output in kernel.form.outputs]
        if any(
            _is_tiny(base) for each, base in zip(kernel.form.operands, bases, strict=True) if each in targets
        ):
            self.statements.note_tiny_write()

    def _site(self, kernel: Fusion, device: torch.device, results: list[str]) -> LaunchSite:
        bases, windows = [], []
        for argument in kernel.arguments:
            if (shape := argument.packed_shape) is None:
                node, start = self._base(argument.window.value)
                base, offset = self._as_traced(node), start + argument.window.offset
                layout = self._layout(argument.window)
            else:
                base, offset = self._argument(argument, kernel), 0
                layout = f"{self._sizes(shape)}, {self._sizes(contiguous_strides(shape))}"
            bases.append(base)
            windows.append(f"({layout}, {self._size(offset)})")
        made = (
            "None" if isinstance(each.value, Store) else f"({self._layout(each.value)}, {each.value.dtype})"
            for each in kernel.results
        )
        numbers = _tuple(map(_tuple, (windows, map(self._scalar, kernel.scalars), made)))
        return LaunchSite(self.launchers[_shared_by(kernel)], device, tuple(bases), tuple(results), numbers)


def _shared_by(fusion: Fusion) -> _Shared:
    """Fusions share a launcher if they have one form, and agree on which of its axes are dynamic."""
    return fusion.form, fusion.dynamic


def _label(node: fx.Node) -> str:
    """Only torch's own ops are named: a user's may be called anything."""
    return f"aten_{op_name(node)}" if getattr(node.target, "namespace", None) == "aten" else "call"


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"


def _is_changed(node: fx.Node) -> bool:
    return bool(writes_to(node)) or any(has_effect(each) and each.args[:1] == (node,) for each in node.users)


def _is_tiny(node: fx.Node) -> bool:
    """Whether a node has a few numbers, in memory that no larger tensor shares."""
    owner = owner_of(node)
    examples = (each.meta.get("val") for each in (node, owner))
    counts = (each.numel() if isinstance(each, torch.Tensor) else None for each in examples)
    return not has_effect(owner) and all(type(count) is int and count <= FEW for count in counts)
