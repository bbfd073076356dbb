"""The PyPTO Pro kernel language, name for name: `import pto_inductor.language as pl`.

The names are made from the op table. `__init__.pyi` spells them out for editors.
"""

from pto_inductor.language import api as _api
from pto_inductor.language.dispatch import Home as _Home
from pto_inductor.language.kernels import make_jit as _make_jit
from pto_inductor.language.missing import attribute_of_pl as _attribute_of_pl
from pto_inductor.language.modules import load_module as load_module
from pto_inductor.language.tiling import TilingKeyField as TilingKeyField

jit = _make_jit(_Home())
globals().update(_api.NAMES, __getattr__=_attribute_of_pl)
__all__ = ["TilingKeyField", "jit", *_api.NAMES]
