"""Every name of `pl`, apart from `jit`."""

from __future__ import annotations

from enum import Enum
from typing import Any

from pto_inductor.ir.ops import enums
from pto_inductor.ir.ops.vf import enums as vf_enums
from pto_inductor.ir.types import PUBLIC_NAMES, DType, Layout
from pto_inductor.language import decorators, namespaces, parameter_types
from pto_inductor.language.tensor_lists import make_list_tensor_desc
from pto_inductor.language.tile_type import TileType

ENUMS: dict[str, type] = {name: enum for enum, name in PUBLIC_NAMES.items()} | {
    name: enum
    for module in (enums, vf_enums)
    for name, enum in vars(module).items()
    if isinstance(enum, type) and issubclass(enum, Enum) and enum.__members__
}

NAMES: dict[str, Any] = {
    **{repr(dtype): dtype for dtype in DType},
    **{layout.name: layout for layout in Layout},
    **{size.name: size for size in parameter_types.Size},
    **ENUMS,
    **{
        cls.__name__: cls
        for cls in (parameter_types.Tensor, parameter_types.Ptr, parameter_types.Tile, parameter_types.Scalar)
    },
    **{direction.name: direction for direction in parameter_types.Direction},
    "Layout": Layout,
    "TileType": TileType,
    "make_list_tensor_desc": make_list_tensor_desc,
    "vector_function": decorators.vector_function,
    "inline": decorators.inline,
    **{name: getattr(namespaces, name) for name in ("Vf", "system", "simt", "mutex", "pipeline")},
    **namespaces.members(""),
}
