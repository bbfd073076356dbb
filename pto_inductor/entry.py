"""The entry point of `backend="pto"`.

torch imports this before it traces the model, on one core. Meanwhile another can build the `cpu` runtime.
"""

import sys

from pto_inductor.targets import cpu, settings

if settings.current().target in ("auto", "cpu") and "torch_npu" not in sys.modules:
    cpu.prepare()

from pto_inductor.backend import compile_graph

__all__ = ["compile_graph"]
