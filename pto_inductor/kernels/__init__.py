"""Hand-written `pl` kernels, as functions on tensors: examples to learn from, and baselines to beat.

They run where any hand-written kernel does. They record no gradients.
"""

from pto_inductor.kernels.elementwise import add
from pto_inductor.kernels.flash_attention import attention
from pto_inductor.kernels.fused_softmax import matmul_softmax
from pto_inductor.kernels.product import matmul
from pto_inductor.kernels.row_softmax import softmax

__all__ = ["add", "attention", "matmul", "matmul_softmax", "softmax"]
