# Written by docs/generate.py from the op table.
# ruff: noqa
# fmt: off
from typing import Any
import pto_inductor.ir.ops.enums
import pto_inductor.ir.ops.vf.enums
import pto_inductor.ir.types
import pto_inductor.language.decorators
import pto_inductor.language.modules
import pto_inductor.language.parameter_types
import pto_inductor.language.tensor_lists
import pto_inductor.language.tile_type
import pto_inductor.language.tiling

TilingKeyField = pto_inductor.language.tiling.TilingKeyField
def jit(function: Any = None, /, *, arch: Any = None, auto_mutex: Any = True, name: Any = None, pipeline: Any = None, tiling_key: Any = None, datatype: Any = None, compile_timeout: Any = None, sanitizer: Any = False, mode: Any = 'simd', max_threads: Any = None) -> Any:
    """Makes a function a kernel. Its source is compiled at the first `kernel[stream, blocks](...)`.

    `auto_mutex` orders the pipes that use a tile group. `pipeline` turns on the auto pipeline.
    `tiling_key` and `datatype` name compile-time values, which a launch passes as dicts after `blocks`.
    With `mode="simt"` the body is the code of one thread, launched as `kernel[grid, threads](...)`.
    `compile_timeout` and `sanitizer` change nothing here: `sim` always checks bounds and races."""
DT_BOOL: Any
DT_INT4: Any
DT_INT8: Any
DT_INT16: Any
DT_INT32: Any
DT_INT64: Any
DT_UINT4: Any
DT_UINT8: Any
DT_UINT16: Any
DT_UINT32: Any
DT_UINT64: Any
DT_FP16: Any
DT_BF16: Any
DT_FP32: Any
DT_FP8E4M3FN: Any
DT_FP8E5M2: Any
DT_FP8E8M0: Any
DT_FP4E2M1: Any
DT_FP4E1M2: Any
DT_HF8: Any
ND: Any
DN: Any
NZ: Any
ZN: Any
NN: Any
ZZ: Any
DYNAMIC = pto_inductor.language.parameter_types.Size.DYNAMIC
STATIC = pto_inductor.language.parameter_types.Size.STATIC
MemorySpace = pto_inductor.ir.types.Space
PipeType = pto_inductor.ir.types.Pipe
TilePad = pto_inductor.ir.types.Pad
TensorLayout = pto_inductor.ir.types.Layout
ReluPreMode = pto_inductor.ir.ops.enums.ReluPreMode
AtomicType = pto_inductor.ir.ops.enums.AtomicType
STPhase = pto_inductor.ir.ops.enums.STPhase
AccPhase = pto_inductor.ir.ops.enums.AccPhase
AccToVecMode = pto_inductor.ir.ops.enums.AccToVecMode
RoundMode = pto_inductor.ir.ops.enums.RoundMode
QuantMode = pto_inductor.ir.ops.enums.QuantMode
FillPadMode = pto_inductor.ir.ops.enums.FillPadMode
CrossCoreSyncMode = pto_inductor.ir.ops.enums.CrossCoreSyncMode
SyncCoreType = pto_inductor.ir.ops.enums.SyncCoreType
SyncAllMode = pto_inductor.ir.ops.enums.SyncAllMode
CacheLine = pto_inductor.ir.ops.enums.CacheLine
DcciDst = pto_inductor.ir.ops.enums.DcciDst
SaturationFlagMode = pto_inductor.ir.ops.enums.SaturationFlagMode
HF32RoundMode = pto_inductor.ir.ops.enums.HF32RoundMode
TLoadL2Hint = pto_inductor.ir.ops.enums.TLoadL2Hint
TStoreL2Hint = pto_inductor.ir.ops.enums.TStoreL2Hint
BinType = pto_inductor.ir.ops.vf.enums.BinType
CastLayout = pto_inductor.ir.ops.vf.enums.CastLayout
DataCopyMode = pto_inductor.ir.ops.vf.enums.DataCopyMode
DuplicatePos = pto_inductor.ir.ops.vf.enums.DuplicatePos
HistType = pto_inductor.ir.ops.vf.enums.HistType
IndexOrder = pto_inductor.ir.ops.vf.enums.IndexOrder
LoadDist = pto_inductor.ir.ops.vf.enums.LoadDist
MaskPattern = pto_inductor.ir.ops.vf.enums.MaskPattern
MaskWidth = pto_inductor.ir.ops.vf.enums.MaskWidth
MemBarMode = pto_inductor.ir.ops.vf.enums.MemBarMode
MergeMode = pto_inductor.ir.ops.vf.enums.MergeMode
PackPart = pto_inductor.ir.ops.vf.enums.PackPart
SaturateMode = pto_inductor.ir.ops.vf.enums.SaturateMode
SqueezeMode = pto_inductor.ir.ops.vf.enums.SqueezeMode
StoreDist = pto_inductor.ir.ops.vf.enums.StoreDist
VFRoundMode = pto_inductor.ir.ops.vf.enums.VFRoundMode
Tensor: Any
"""`pl.Tensor[[sizes], dtype]`: a contiguous tensor in global memory. A third item gives its layout.

A size is an integer that must match, `pl.DYNAMIC`, or `pl.STATIC`, which compiles the kernel once for
each value. A final `...` stands for any number of static sizes."""
Ptr: Any
"""`pl.Ptr[dtype]`: the address of any tensor's first element, or None. View it with `pl.make_tensor`."""
Tile: Any
"""`pl.Tile[[rows, columns], dtype]`: documents a helper's tile parameter."""
Scalar: Any
"""`pl.Scalar[dtype]`: the same as the dtype alone."""
Input = pto_inductor.language.parameter_types.Direction.Input
Output = pto_inductor.language.parameter_types.Direction.Output
Layout = pto_inductor.ir.types.Layout
TileType = pto_inductor.language.tile_type.TileType
make_list_tensor_desc = pto_inductor.language.tensor_lists.make_list_tensor_desc
vector_function = pto_inductor.language.decorators.vector_function
inline = pto_inductor.language.decorators.inline
class Vf:
    """The ops of a vector function, which work on registers."""
    @staticmethod
    def add(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src0 + src1`."""
    @staticmethod
    def sub(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src0 - src1`."""
    @staticmethod
    def mul(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src0 * src1`."""
    @staticmethod
    def div(src0: Any, src1: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src0 / src1`."""
    @staticmethod
    def max(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The larger source."""
    @staticmethod
    def min(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The smaller source."""
    @staticmethod
    def adds(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src + scalar`."""
    @staticmethod
    def subs(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src - scalar`."""
    @staticmethod
    def muls(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src * scalar`."""
    @staticmethod
    def maxs(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The larger of `src` and `scalar`."""
    @staticmethod
    def mins(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The smaller of `src` and `scalar`."""
    @staticmethod
    def abs(src: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The absolute value."""
    @staticmethod
    def neg(src: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`-src`."""
    @staticmethod
    def relu(src: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`max(src, 0)`."""
    @staticmethod
    def leaky_relu(src: Any, alpha: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src`, times the scalar `alpha` where it is negative."""
    @staticmethod
    def prelu(src: Any, slope: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src`, times `slope` where it is negative."""
    @staticmethod
    def sqrt(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The square root."""
    @staticmethod
    def exp(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`e ** src`."""
    @staticmethod
    def ln(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The natural logarithm."""
    @staticmethod
    def log(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The natural logarithm."""
    @staticmethod
    def log2(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`ln(src)` times `1 / ln(2)`."""
    @staticmethod
    def log10(src: Any, mask: Any, *, precision: Any = None, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`ln(src)` times `1 / ln(10)`."""
    @staticmethod
    def abs_sub(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`abs(src0 - src1)`."""
    @staticmethod
    def truncate(src: Any, mask: Any, *, round_mode: Any = VFRoundMode.CAST_TRUNC, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """Rounds to a whole number of the same dtype: toward zero, or as `round_mode` says."""
    @staticmethod
    def axpy(src: Any, scalar: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`dst = src * scalar + dst`, rounded once."""
    @staticmethod
    def mul_add_dst(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`dst = src0 * src1 + dst`, rounded once."""
    @staticmethod
    def mul_dst_add(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`dst = dst * src0 + src1`, rounded once."""
    @staticmethod
    def and_(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The bitwise and of vectors or of masks."""
    @staticmethod
    def or_(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The bitwise or of vectors or of masks."""
    @staticmethod
    def xor(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The bitwise exclusive or of vectors or of masks."""
    @staticmethod
    def not_(src: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The complement of vectors or of masks."""
    @staticmethod
    def shift_left(src: Any, shift: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src << shift`."""
    @staticmethod
    def shift_right(src: Any, shift: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src >> shift`, keeping the sign of a signed dtype."""
    @staticmethod
    def eq(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a == b`."""
    @staticmethod
    def ne(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a != b`."""
    @staticmethod
    def lt(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a < b`."""
    @staticmethod
    def le(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a <= b`."""
    @staticmethod
    def gt(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a > b`."""
    @staticmethod
    def ge(a: Any, b: Any, mask: Any, *, cmp_dtype: Any = None, dtype: Any = None) -> Any:
        """The mask of the active lanes where `a >= b`."""
    @staticmethod
    def select(src_true: Any, src_false: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """`src_true` in the active lanes and `src_false` in the others."""
    @staticmethod
    def mull(src0: Any, src1: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The low and the high word of `src0 * src1`."""
    @staticmethod
    def addc(src0: Any, src1: Any, carry_in: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The carry and the sum of `src0 + src1 + carry_in`."""
    @staticmethod
    def subc(src0: Any, src1: Any, borrow_in: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The borrow and the difference of `src0 - src1 - borrow_in`."""
    @staticmethod
    def reduce_sum(src: Any, mask: Any, *, datablock: Any = False, merge_mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The pairwise sum of the active lanes, in lane 0. With `datablock=True`, one result for each 32 bytes, in the first eight lanes."""
    @staticmethod
    def reduce_max(src: Any, mask: Any, *, datablock: Any = False, merge_mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The largest active lane, in lane 0, and the bits of its index in lane 1. With `datablock=True`, one result for each 32 bytes, in the first eight lanes."""
    @staticmethod
    def reduce_min(src: Any, mask: Any, *, datablock: Any = False, merge_mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The smallest active lane, in lane 0, and the bits of its index in lane 1. With `datablock=True`, one result for each 32 bytes, in the first eight lanes."""
    @staticmethod
    def pair_reduce_sum(src: Any, mask: Any, *, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """The sums of neighbouring lanes, in the lower half."""
    @staticmethod
    def create_mask(*, pattern: Any = MaskPattern.ALL, dtype: Any = None) -> Any:
        """A mask with a fixed pattern, for lanes of `dtype`."""
    @staticmethod
    def update_mask(scalar: Any, *, dtype: Any = None) -> Any:
        """A mask of the first `scalar` lanes of `dtype`. The count is unsigned, and is left as it was."""
    @staticmethod
    def get_mask_spr(*, width: Any = MaskWidth.B32, dtype: Any = None) -> Any:
        """The mask that `pl.set_vec_mask` set."""
    @staticmethod
    def mask_gen_with_reg_tensor(src: Any, *, offset: Any = 0, dtype: Any = None) -> Any:
        """A mask from the bits of a register: one bit for each lane, from group number `offset`."""
    @staticmethod
    def full(scalar_or_src: Any, mask: Any = None, *, mode: Any = MergeMode.ZEROING, pos: Any = DuplicatePos.LOWEST, dtype: Any = None) -> Any:
        """A scalar, or the lowest or highest lane of a register, in every active lane."""
    @staticmethod
    def arange(start: Any, *, index_order: Any = IndexOrder.INCREASE_ORDER, dtype: Any = None) -> Any:
        """`start + lane`, or the same numbers in reverse."""
    @staticmethod
    def move(src: Any, mask: Any = None, *, mode: Any = MergeMode.MERGING, dtype: Any = None) -> Any:
        """A copy. Inactive lanes of a vector keep their values, and those of a mask are cleared."""
    @staticmethod
    def bit_cast(src: Any, *, dtype: Any = None) -> Any:
        """The same bytes, seen as `dtype`."""
    @staticmethod
    def astype(src: Any, mask: Any, *, layout: Any = CastLayout.ZERO, round_mode: Any = None, saturate: Any = SaturateMode.OFF, mode: Any = MergeMode.ZEROING, dtype: Any = None) -> Any:
        """Converts to `dtype`. The narrower type takes every second or fourth lane, starting at `layout`."""
    @staticmethod
    def exp_sub(src: Any, max_val: Any, mask: Any, *, layout: Any = CastLayout.ZERO, dtype: Any = None) -> Any:
        """`exp(src - max_val)` in fp32. Of fp16 sources it takes every second lane, starting at `layout`."""
    @staticmethod
    def muls_cast(src: Any, scalar: Any, mask: Any, *, layout: Any = CastLayout.ZERO, dtype: Any = None) -> Any:
        """`src * scalar` as fp16, ties away from zero, in every second lane starting at `layout`."""
    @staticmethod
    def interleave(src0: Any, src1: Any, *, dtype: Any = None) -> Any:
        """The lanes of the two sources in turn, over two registers."""
    @staticmethod
    def de_interleave(src0: Any, src1: Any, *, dtype: Any = None) -> Any:
        """The even lanes of both sources, and their odd lanes."""
    @staticmethod
    def pack(src: Any, *, part: Any = PackPart.LOWER, dtype: Any = None) -> Any:
        """The low half of every lane, gathered in one half of the result."""
    @staticmethod
    def unpack(src: Any, *, part: Any = PackPart.LOWER, dtype: Any = None) -> Any:
        """One half of the lanes, extended to twice their width."""
    @staticmethod
    def squeeze(src: Any, mask: Any, *, gather_mode: Any = SqueezeMode.STORE_REG, dtype: Any = None) -> Any:
        """The active lanes, moved to the front. A following `store_unalign` stores just those."""
    @staticmethod
    def unsqueeze(mask: Any, *, dtype: Any = None) -> Any:
        """For each lane, the number of active lanes before it."""
    @staticmethod
    def histograms(src: Any, mask: Any, *, bin_type: Any = BinType.BIN0, hist_type: Any = HistType.ACCUMULATE, dtype: Any = None) -> Any:
        """Adds to each lane of the destination how many active bytes equal that bin, or are at most it."""
    @staticmethod
    def load_align(src: Any, offset: Any = None, *, dist: Any = LoadDist.NORM, data_copy_mode: Any = DataCopyMode.NORM, block_stride: Any = 0, repeat_stride: Any = 0, post_update: Any = False, dtype: Any = None) -> Any:
        """Loads a register from a 32-byte boundary. `dist` broadcasts, unpacks or splits on the way."""
    @staticmethod
    def store_align(dst: Any, src: Any, mask: Any = None, offset: Any = None, stride: Any = None, *, dist: Any = StoreDist.NORM, data_copy_mode: Any = DataCopyMode.NORM, block_stride: Any = 0, repeat_stride: Any = 0, post_update: Any = False) -> Any:
        """Stores the active lanes at a 32-byte boundary. To interleave, pass two before the mask. With `data_copy_mode`, the arguments after the mask are the block stride and the repeat stride."""
    @staticmethod
    def load(src_ptr: Any, stride: Any = None, *, post_update: Any = False, repeat_stride: Any = None, count: Any = None, dtype: Any = None) -> Any:
        """Loads a register from any address, which then advances by `stride`."""
    @staticmethod
    def store(dst_ptr: Any, src: Any, count: Any = None, *, post_update: Any = False, repeat_stride: Any = None) -> Any:
        """Stores the first `count` lanes at any address, which then advances past them."""
    @staticmethod
    def load_unalign_init(*, dtype: Any = None) -> Any:
        """The state of a run of unaligned loads."""
    @staticmethod
    def load_unalign_pre(ureg: Any, src_ptr: Any) -> Any:
        """Starts a run of unaligned loads."""
    @staticmethod
    def load_unalign(ureg: Any, src_ptr: Any, stride: Any = None, *, post_update: Any = False, dtype: Any = None) -> Any:
        """Loads a register from any address, which then advances by `stride`."""
    @staticmethod
    def unalign_reg_for_store(*, dtype: Any = None) -> Any:
        """The state of a run of unaligned stores."""
    @staticmethod
    def store_unalign(dst_ptr: Any, src: Any, align_reg: Any, stride: Any = None, *, post_update: Any = False) -> Any:
        """Stores `stride` lanes at any address. With no stride, appends the lanes of the last `squeeze`."""
    @staticmethod
    def store_unalign_post(dst_ptr: Any, align_reg: Any, stride: Any = None, *, post_update: Any = False) -> Any:
        """Ends a run of unaligned stores."""
    @staticmethod
    def squeeze_store_unalign(dst_ptr: Any, src: Any, align_reg: Any) -> Any:
        """Appends the lanes of the last `squeeze`."""
    @staticmethod
    def squeeze_store_unalign_post(dst_ptr: Any, align_reg: Any) -> Any:
        """Ends a run of such stores."""
    @staticmethod
    def gather(src: Any, indices: Any, mask: Any = None, *, data_copy_mode: Any = DataCopyMode.NORM, dtype: Any = None) -> Any:
        """Picks elements of a tile, or lanes of a register, by index. `DATA_BLOCK_LOAD` picks 32-byte blocks."""
    @staticmethod
    def scatter(base_ptr: Any, src: Any, index: Any, mask: Any) -> Any:
        """Stores each active lane at its own index."""
    @staticmethod
    def create_addr_reg(index0: Any, stride0: Any = None, index1: Any = None, stride1: Any = None, index2: Any = None, stride2: Any = None, index3: Any = None, stride3: Any = None, *, dtype: Any = None) -> Any:
        """The offset `index0 * stride0 + ...` for `load_align` and `store_align`. Later PyPTO takes only the strides: the indices count the turns of the loops around it, the outermost first."""
    @staticmethod
    def clear_spr() -> Any:
        """Restarts the position at which `store_unalign` appends."""
    @staticmethod
    def mem_bar(*, mode: Any = MemBarMode.VST_VLD) -> Any:
        """Makes later accesses wait for earlier ones. Loading what this function stored needs `VST_VLD`."""
class system:
    """Synchronisation between pipes and between cores."""
    @staticmethod
    def sync_src(*, set_pipe: Any, wait_pipe: Any, event_id: Any) -> Any:
        """Set a flag once the earlier work of `set_pipe` has finished."""
    @staticmethod
    def sync_dst(*, set_pipe: Any, wait_pipe: Any, event_id: Any) -> Any:
        """Hold `wait_pipe` until the flag is set, then clear it."""
    @staticmethod
    def set_cross_core(*, pipe: Any, event_id: Any, sync_mode: Any = CrossCoreSyncMode.INTRA_BLOCK) -> Any:
        """Signal other cores once the earlier work of `pipe` has finished."""
    @staticmethod
    def wait_cross_core(*, pipe: Any, event_id: Any, sync_mode: Any = CrossCoreSyncMode.INTRA_BLOCK) -> Any:
        """Hold `pipe`, and no other, until the signal has come."""
    @staticmethod
    def mutex_lock(*, pipe: Any, mutex_id: Any, mode: Any = 0, max_mutex_id: Any = 2, mutex_ids: Any = None) -> Any:
        """Hold `pipe` until every earlier holder of the mutex has released it."""
    @staticmethod
    def mutex_unlock(*, pipe: Any, mutex_id: Any, mode: Any = 0, max_mutex_id: Any = 2, mutex_ids: Any = None) -> Any:
        """Release the mutex once the earlier work of `pipe` has finished."""
    @staticmethod
    def bar_m() -> Any:
        """Finish the earlier work of pipe M before any later work starts there."""
    @staticmethod
    def bar_mte1() -> Any:
        """Finish the earlier work of pipe MTE1 before any later work starts there."""
    @staticmethod
    def bar_mte2() -> Any:
        """Finish the earlier work of pipe MTE2 before any later work starts there."""
    @staticmethod
    def bar_mte3() -> Any:
        """Finish the earlier work of pipe MTE3 before any later work starts there."""
    @staticmethod
    def bar_fix() -> Any:
        """Finish the earlier work of pipe FIX before any later work starts there."""
    @staticmethod
    def bar_all() -> Any:
        """Finish the earlier work of every pipe of this core before any later work starts there."""
    @staticmethod
    def sync_all(workspaces: Any = None, *, core_type: Any = SyncCoreType.MIX, mode: Any = SyncAllMode.HARD) -> Any:
        """A barrier among all cores of the launch, or among all those of one kind."""
    @staticmethod
    def dcci(target: Any, offset: Any = None, *, cache_line: Any = CacheLine.ENTIRE_DATA_CACHE, dst: Any = DcciDst.AUTO) -> Any:
        """Write back and drop the scalar unit's cached copy of memory. That cache is not modelled."""
    @staticmethod
    def set_mm_layout_transform(*, enabled: Any) -> Any:
        """Choose the order in which the cube walks the accumulator. Values do not change."""
    @staticmethod
    def enable_hf32() -> Any:
        """From now on the cube rounds FP32 factors to 10 bits of mantissa."""
    @staticmethod
    def disable_hf32() -> Any:
        """From now on the cube takes FP32 factors as they are."""
    @staticmethod
    def set_hf32_round_mode(mode: Any) -> Any:
        """How those ties round: a `HF32RoundMode`, or its number."""
    @staticmethod
    def icache_preload(length: Any) -> Any:
        """Fetch instructions ahead, in units of 2 KiB. It does nothing here."""
    @staticmethod
    def dsb() -> Any:
        """Wait for the scalar unit's own accesses to memory. It does nothing here."""
    @staticmethod
    def wait_pre_task_end(force: Any = False) -> Any:
        """Wait for the launch before, in a fused launch. It does nothing here."""
    @staticmethod
    def set_next_task_start(force: Any = False) -> Any:
        """Let the next launch start, in a fused launch. It does nothing here."""
class simt:
    """Scalar code run by many threads."""
    @staticmethod
    def syncthreads() -> Any:
        """Wait for every thread of the launch."""
    @staticmethod
    def threadfence_block() -> Any:
        """Let this launch's threads see what this one has written before what it writes next."""
    @staticmethod
    def threadfence() -> Any:
        """The same, for the threads of every core."""
    @staticmethod
    def atomic_add(container: Any, indices: Any, value: Any) -> Any:
        """Add to an element. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_sub(container: Any, indices: Any, value: Any) -> Any:
        """Subtract from an element. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_max(container: Any, indices: Any, value: Any) -> Any:
        """Keep the larger. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_min(container: Any, indices: Any, value: Any) -> Any:
        """Keep the smaller. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_and(container: Any, indices: Any, value: Any) -> Any:
        """Clear the bits that `value` lacks. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_or(container: Any, indices: Any, value: Any) -> Any:
        """Set the bits of `value`. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_xor(container: Any, indices: Any, value: Any) -> Any:
        """Flip the bits of `value`. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_exch(container: Any, indices: Any, value: Any) -> Any:
        """Replace an element. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_cas(container: Any, indices: Any, compare: Any, value: Any) -> Any:
        """Replace it if it is `compare`. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_inc(container: Any, indices: Any, limit: Any) -> Any:
        """Count up, from `limit` back to 0. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def atomic_dec(container: Any, indices: Any, limit: Any) -> Any:
        """Count down, from 0 back to `limit`. Gives the old value, unless it has 16 bits."""
    @staticmethod
    def lane_id() -> Any:
        """This thread's place in its warp."""
    @staticmethod
    def lanemask_eq() -> Any:
        """A bit for this lane."""
    @staticmethod
    def lanemask_lt() -> Any:
        """A bit for each lane below this one."""
    @staticmethod
    def lanemask_le() -> Any:
        """A bit for this lane and each below it."""
    @staticmethod
    def lanemask_gt() -> Any:
        """A bit for each lane above this one."""
    @staticmethod
    def lanemask_ge() -> Any:
        """A bit for this lane and each above it."""
    @staticmethod
    def warp_active_mask() -> Any:
        """A bit for each active lane."""
    @staticmethod
    def warp_ballot(predicate: Any) -> Any:
        """A bit for each active lane where it holds."""
    @staticmethod
    def warp_any(predicate: Any) -> Any:
        """1 if it holds on any active lane, else 0."""
    @staticmethod
    def warp_all(predicate: Any) -> Any:
        """1 if it holds on every active lane, else 0."""
    @staticmethod
    def warp_shfl(value: Any, src_lane: Any, width: Any = 32) -> Any:
        """The value of another lane, within parts of `width` lanes."""
    @staticmethod
    def warp_shfl_up(value: Any, delta: Any, width: Any = 32) -> Any:
        """The value `delta` lanes below, or this lane's own."""
    @staticmethod
    def warp_shfl_down(value: Any, delta: Any, width: Any = 32) -> Any:
        """The value `delta` lanes above, or this lane's own."""
    @staticmethod
    def warp_shfl_xor(value: Any, lane_mask: Any, width: Any = 32) -> Any:
        """The value of the lane whose number differs in the bits of `lane_mask`."""
    @staticmethod
    def warp_reduce_add(value: Any) -> Any:
        """The sum over the active lanes."""
    @staticmethod
    def warp_reduce_max(value: Any) -> Any:
        """The maximum over the active lanes."""
    @staticmethod
    def warp_reduce_min(value: Any) -> Any:
        """The minimum over the active lanes."""
    @staticmethod
    def sqrt(value: Any) -> Any:
        """The square root."""
    @staticmethod
    def rsqrt(value: Any) -> Any:
        """One over the square root."""
    @staticmethod
    def exp(value: Any) -> Any:
        """e to this power."""
    @staticmethod
    def exp2(value: Any) -> Any:
        """2 to this power."""
    @staticmethod
    def exp10(value: Any) -> Any:
        """10 to this power."""
    @staticmethod
    def log(value: Any) -> Any:
        """The natural logarithm."""
    @staticmethod
    def log2(value: Any) -> Any:
        """The logarithm to base 2."""
    @staticmethod
    def log10(value: Any) -> Any:
        """The logarithm to base 10."""
    @staticmethod
    def sin(value: Any) -> Any:
        """The sine."""
    @staticmethod
    def cos(value: Any) -> Any:
        """The cosine."""
    @staticmethod
    def tanh(value: Any) -> Any:
        """The hyperbolic tangent."""
    @staticmethod
    def floor(value: Any) -> Any:
        """Round down."""
    @staticmethod
    def ceil(value: Any) -> Any:
        """Round up."""
    @staticmethod
    def trunc(value: Any) -> Any:
        """Round towards zero."""
    @staticmethod
    def rcp(value: Any) -> Any:
        """The reciprocal."""
    @staticmethod
    def cbrt(value: Any) -> Any:
        """The cube root."""
    @staticmethod
    def rcbrt(value: Any) -> Any:
        """One over the cube root."""
    @staticmethod
    def expm1(value: Any) -> Any:
        """`exp(value) - 1`."""
    @staticmethod
    def log1p(value: Any) -> Any:
        """`log(1 + value)`."""
    @staticmethod
    def logb(value: Any) -> Any:
        """The binary exponent, as a float."""
    @staticmethod
    def tan(value: Any) -> Any:
        """The tangent."""
    @staticmethod
    def asin(value: Any) -> Any:
        """The inverse sine."""
    @staticmethod
    def acos(value: Any) -> Any:
        """The inverse cosine."""
    @staticmethod
    def atan(value: Any) -> Any:
        """The inverse tangent."""
    @staticmethod
    def sinh(value: Any) -> Any:
        """The hyperbolic sine."""
    @staticmethod
    def cosh(value: Any) -> Any:
        """The hyperbolic cosine."""
    @staticmethod
    def asinh(value: Any) -> Any:
        """The inverse hyperbolic sine."""
    @staticmethod
    def acosh(value: Any) -> Any:
        """The inverse hyperbolic cosine."""
    @staticmethod
    def atanh(value: Any) -> Any:
        """The inverse hyperbolic tangent."""
    @staticmethod
    def sinpi(value: Any) -> Any:
        """The sine of π times this."""
    @staticmethod
    def cospi(value: Any) -> Any:
        """The cosine of π times this."""
    @staticmethod
    def tanpi(value: Any) -> Any:
        """The tangent of π times this."""
    @staticmethod
    def saturate(value: Any) -> Any:
        """Clamp to [0, 1]. NaN gives 0."""
    @staticmethod
    def erf(value: Any) -> Any:
        """The error function."""
    @staticmethod
    def erfc(value: Any) -> Any:
        """`1 - erf(value)`."""
    @staticmethod
    def erfcx(value: Any) -> Any:
        """`exp(value²) * erfc(value)`."""
    @staticmethod
    def erfinv(value: Any) -> Any:
        """The inverse of `erf`."""
    @staticmethod
    def erfcinv(value: Any) -> Any:
        """The inverse of `erfc`."""
    @staticmethod
    def normcdf(value: Any) -> Any:
        """The standard normal distribution."""
    @staticmethod
    def normcdfinv(value: Any) -> Any:
        """The inverse of `normcdf`."""
    @staticmethod
    def tgamma(value: Any) -> Any:
        """The gamma function."""
    @staticmethod
    def lgamma(value: Any) -> Any:
        """The logarithm of the gamma function's magnitude."""
    @staticmethod
    def j0(value: Any) -> Any:
        """Bessel's J of order 0."""
    @staticmethod
    def j1(value: Any) -> Any:
        """Bessel's J of order 1."""
    @staticmethod
    def y0(value: Any) -> Any:
        """Bessel's Y of order 0."""
    @staticmethod
    def y1(value: Any) -> Any:
        """Bessel's Y of order 1."""
    @staticmethod
    def cyl_bessel_i0(value: Any) -> Any:
        """Bessel's I of order 0."""
    @staticmethod
    def cyl_bessel_i1(value: Any) -> Any:
        """Bessel's I of order 1."""
    @staticmethod
    def rint(value: Any, *, dtype: Any = None) -> Any:
        """Round to the nearest integer, with ties to even."""
    @staticmethod
    def round(value: Any, *, dtype: Any = None) -> Any:
        """Round to the nearest integer, with ties away from zero."""
    @staticmethod
    def abs(value: Any) -> Any:
        """The magnitude."""
    @staticmethod
    def isnan(value: Any) -> Any:
        """Whether it is NaN."""
    @staticmethod
    def isinf(value: Any) -> Any:
        """Whether it is infinite."""
    @staticmethod
    def isfinite(value: Any) -> Any:
        """Whether it is finite."""
    @staticmethod
    def signbit(value: Any) -> Any:
        """The sign bit, as 0 or 1."""
    @staticmethod
    def ilogb(value: Any) -> Any:
        """The binary exponent. 0 and NaN give the least INT32."""
    @staticmethod
    def min(lhs: Any, rhs: Any) -> Any:
        """The smaller. A NaN is passed over."""
    @staticmethod
    def max(lhs: Any, rhs: Any) -> Any:
        """The larger. A NaN is passed over."""
    @staticmethod
    def min_nan(lhs: Any, rhs: Any) -> Any:
        """The smaller, or NaN."""
    @staticmethod
    def max_nan(lhs: Any, rhs: Any) -> Any:
        """The larger, or NaN."""
    @staticmethod
    def equ(lhs: Any, rhs: Any) -> Any:
        """`lhs == rhs`, or either is NaN."""
    @staticmethod
    def ltu(lhs: Any, rhs: Any) -> Any:
        """`lhs < rhs`, or either is NaN."""
    @staticmethod
    def leu(lhs: Any, rhs: Any) -> Any:
        """`lhs <= rhs`, or either is NaN."""
    @staticmethod
    def gtu(lhs: Any, rhs: Any) -> Any:
        """`lhs > rhs`, or either is NaN."""
    @staticmethod
    def geu(lhs: Any, rhs: Any) -> Any:
        """`lhs >= rhs`, or either is NaN."""
    @staticmethod
    def fma(lhs: Any, rhs: Any, addend: Any) -> Any:
        """`lhs * rhs + addend`, rounded once."""
    @staticmethod
    def fma_relu(lhs: Any, rhs: Any, addend: Any) -> Any:
        """`fma`, with 0 for a negative result."""
    @staticmethod
    def pow(lhs: Any, rhs: Any) -> Any:
        """`lhs` to the power `rhs`."""
    @staticmethod
    def fmod(lhs: Any, rhs: Any) -> Any:
        """What a truncating division leaves."""
    @staticmethod
    def remainder(lhs: Any, rhs: Any) -> Any:
        """What a rounding division leaves."""
    @staticmethod
    def fdim(lhs: Any, rhs: Any) -> Any:
        """`lhs - rhs`, or 0."""
    @staticmethod
    def atan2(y: Any, x: Any) -> Any:
        """The angle of the point (x, y)."""
    @staticmethod
    def copysign(magnitude: Any, sign: Any) -> Any:
        """One's magnitude with the other's sign."""
    @staticmethod
    def nextafter(value: Any, direction: Any) -> Any:
        """The next float towards `direction`."""
    @staticmethod
    def ldexp(value: Any, exponent: Any) -> Any:
        """`value * 2**exponent`."""
    @staticmethod
    def scalbn(value: Any, exponent: Any) -> Any:
        """`value * 2**exponent`."""
    @staticmethod
    def hypot(lhs: Any, rhs: Any) -> Any:
        """The length of a vector."""
    @staticmethod
    def norm3d(x: Any, y: Any, z: Any) -> Any:
        """The length of a vector."""
    @staticmethod
    def norm4d(x: Any, y: Any, z: Any, w: Any) -> Any:
        """The length of a vector."""
    @staticmethod
    def rhypot(lhs: Any, rhs: Any) -> Any:
        """One over the length of a vector."""
    @staticmethod
    def rnorm3d(x: Any, y: Any, z: Any) -> Any:
        """One over the length of a vector."""
    @staticmethod
    def rnorm4d(x: Any, y: Any, z: Any, w: Any) -> Any:
        """One over the length of a vector."""
    @staticmethod
    def jn(order: Any, value: Any) -> Any:
        """Bessel's J of a whole order."""
    @staticmethod
    def yn(order: Any, value: Any) -> Any:
        """Bessel's Y of a whole order."""
    @staticmethod
    def cast(value: Any, dtype: Any, *, mode: Any = RoundMode.CAST_NONE) -> Any:
        """Convert a scalar. A float saturates as an integer, and is truncated unless `mode` says otherwise."""
    @staticmethod
    def bitcast(value: Any, dtype: Any) -> Any:
        """The same bits as another dtype."""
    @staticmethod
    def popcount(value: Any) -> Any:
        """How many bits are set."""
    @staticmethod
    def clz(value: Any) -> Any:
        """How many zeros stand before the highest set bit."""
    @staticmethod
    def ffs(value: Any) -> Any:
        """The place of the lowest set bit, from 1; or 0."""
    @staticmethod
    def brev(value: Any) -> Any:
        """The bits in reverse."""
    @staticmethod
    def byte_perm(lhs: Any, rhs: Any, selector: Any) -> Any:
        """Four of the operands' eight bytes, each named by four bits of `selector`."""
    @staticmethod
    def mul_hi(lhs: Any, rhs: Any) -> Any:
        """The product's upper half."""
    @staticmethod
    def mul_i32_to_i64(lhs: Any, rhs: Any) -> Any:
        """The whole product."""
    @staticmethod
    def mul24(lhs: Any, rhs: Any) -> Any:
        """The product of the lowest 24 bits of each."""
    @staticmethod
    def hadd(lhs: Any, rhs: Any) -> Any:
        """The mean, rounded down."""
    @staticmethod
    def rhadd(lhs: Any, rhs: Any) -> Any:
        """The mean, rounded up."""
    @staticmethod
    def sad(lhs: Any, rhs: Any, addend: Any) -> Any:
        """`abs(lhs - rhs) + addend`."""
    @staticmethod
    def launch(function: Any, /, *, threads: Any, args: Any = ()) -> Any:
        """The snapshot's spelling of `function[threads](*args)`."""
    @staticmethod
    def thread_idx() -> Any:
        """This thread's place in its launch, as `.x`, `.y` and `.z`."""
    @staticmethod
    def block_dim() -> Any:
        """The number of threads along `.x`, `.y` and `.z`."""
    @staticmethod
    def block_idx() -> Any:
        """This thread block's place in the grid of a SIMT kernel. In any other kernel, `.x` is the core."""
    @staticmethod
    def grid_dim() -> Any:
        """The sizes of the grid of a SIMT kernel. In any other kernel, `.x` is the number of blocks."""
    @staticmethod
    def linear_thread_idx() -> Any:
        """This thread's number, counting along x, then y, then z."""
    @staticmethod
    def warp_size() -> Any:
        """The number of threads that run in step."""
    @staticmethod
    def this_thread_block() -> Any:
        """The group of all threads of this launch."""
    @staticmethod
    def this_grid() -> Any:
        """The group of the threads of all thread blocks."""
    @staticmethod
    def tiled_partition(parent: Any, size: Any) -> Any:
        """This thread's part, when a thread block or such a part is cut into runs of `size` threads."""
    @staticmethod
    def coalesced_threads() -> Any:
        """The group of the lanes of this warp that are active here."""
    @staticmethod
    def binary_partition(parent: Any, predicate: Any) -> Any:
        """The threads of a group within a warp for which `predicate` is as it is for this one."""
    @staticmethod
    def function(target: Any = None, *, max_threads: Any = None) -> Any:
        """The snapshot's spelling of `@pl.vector_function(mode="simt")`."""
class mutex:
    """Mutexes taken by hand."""
    @staticmethod
    def mutex_lock(*, pipe: Any, mutex_id: Any, mode: Any = 0, max_mutex_id: Any = 2, mutex_ids: Any = None) -> Any:
        """Hold `pipe` until every earlier holder of the mutex has released it."""
    @staticmethod
    def mutex_unlock(*, pipe: Any, mutex_id: Any, mode: Any = 0, max_mutex_id: Any = 2, mutex_ids: Any = None) -> Any:
        """Release the mutex once the earlier work of `pipe` has finished."""
class pipeline:
    """The auto pipeline."""
    @staticmethod
    def stage(function: Any) -> Any:
        """Marks a function as one stage of the auto pipeline."""
    PipelineConfig = pto_inductor.language.decorators.PipelineConfig
def load(dst_tile: Any, src_tensor: Any, offsets: Any, *, order: Any = None, l2_cache_mode: Any = None) -> Any:
    """Copy the valid region of a tile from a tensor. `order` picks the two axes; descending, it transposes. With three axes, the outer two are the tile's lines, merged."""
def load_tile(dst_tile: Any, src_tensor: Any, tile_offsets: Any, *, order: Any = None, l2_cache_mode: Any = None) -> Any:
    """`load`, with the offsets along the tile's two axes counted in whole tiles."""
def store(dst_tensor: Any, src_tile: Any, offsets: Any, *, relu_pre_mode: Any = None, scale: Any = None, order: Any = None, atomic: Any = AtomicType.AtomicNone, phase: Any = None, l2_cache_mode: Any = None) -> Any:
    """Copy the valid region of a tile to a tensor. An accumulator may be scaled, rectified and narrowed."""
def store_tile(dst_tensor: Any, src_tile: Any, tile_offsets: Any, *, relu_pre_mode: Any = None, scale: Any = None, order: Any = None, atomic: Any = AtomicType.AtomicNone, phase: Any = None, l2_cache_mode: Any = None) -> Any:
    """`store`, with the offsets along the tile's two axes counted in whole tiles."""
def move(dst_tile: Any, src_tile: Any, offset: Any = None, *, acc_to_vec_mode: Any = None, relu_pre_mode: Any = None, scale: Any = None, phase: Any = None) -> Any:
    """Copy one tile to another. `offset` picks a part of a larger source, or a place in a larger destination."""
def insert(dst_tile: Any, src_tile: Any, offset: Any, *, relu_pre_mode: Any = None, scale: Any = None, phase: Any = None) -> Any:
    """Copy the valid region of an accumulator or a UB tile, in its layout, into a larger tile at `offset`."""
def matmul(dst_tile: Any, lhs_tile: Any, rhs_tile: Any, bias_tile: Any = None, *, phase: Any = None) -> Any:
    """`dst = lhs @ rhs`, plus a `[1, N]` bias if given. Takes FP16, BF16, FP32, INT8, FP8 or HF8."""
def matmul_acc(dst_tile: Any, acc_tile: Any, lhs_tile: Any, rhs_tile: Any, *, phase: Any = None) -> Any:
    """`dst = acc + lhs @ rhs`."""
def matmul_mx(dst_tile: Any, lhs_tile: Any, rhs_tile: Any, scale_a: Any, scale_b: Any, *, phase: Any = None) -> Any:
    """`dst = lhs @ rhs` in FP8 or FP4, with one scale per 32 of K."""
def matmul_mx_acc(dst_tile: Any, acc_tile: Any, lhs_tile: Any, rhs_tile: Any, scale_a: Any, scale_b: Any, *, phase: Any = None) -> Any:
    """`dst = acc + lhs @ rhs`, scaled as in `matmul_mx`."""
def add(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs + rhs`."""
def sub(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs - rhs`."""
def mul(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs * rhs`."""
def div(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs / rhs`."""
def maximum(out: Any, lhs: Any, rhs: Any, *, dim: Any = None) -> Any:
    """`out = max(lhs, rhs)`. With `dim=0` or `dim=1`, the max of each row or column of `lhs` instead, and `rhs` is a scratch tile."""
def minimum(out: Any, lhs: Any, rhs: Any, *, dim: Any = None) -> Any:
    """`out = min(lhs, rhs)`. With `dim=0` or `dim=1`, the min of each row or column of `lhs` instead, and `rhs` is a scratch tile."""
def rem(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = fmod(lhs, rhs)`."""
def and_(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs & rhs`."""
def or_(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs | rhs`."""
def xor(out: Any, lhs: Any, rhs: Any, tmp: Any) -> Any:
    """`out = lhs ^ rhs`."""
def shl(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs << rhs`."""
def shr(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs >> rhs`."""
def not_(out: Any, src: Any) -> Any:
    """`out = ~src`."""
def neg(out: Any, src: Any) -> Any:
    """`out = -src`."""
def abs(out: Any, src: Any) -> Any:
    """`out = |src|`."""
def exp(out: Any, src: Any) -> Any:
    """`out = exp(src)`."""
def log(out: Any, src: Any) -> Any:
    """`out = ln(src)`."""
def sqrt(out: Any, src: Any) -> Any:
    """`out = sqrt(src)`."""
def rsqrt(out: Any, src: Any) -> Any:
    """`out = 1 / sqrt(src)`."""
def recip(out: Any, src: Any) -> Any:
    """`out = 1 / src`."""
def relu(out: Any, src: Any) -> Any:
    """`out = max(src, 0)`."""
def eq(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs == rhs`, low bit first, for `select`."""
def ne(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs != rhs`, low bit first, for `select`."""
def lt(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs < rhs`, low bit first, for `select`."""
def le(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs <= rhs`, low bit first, for `select`."""
def gt(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs > rhs`, low bit first, for `select`."""
def ge(out: Any, lhs: Any, rhs: Any) -> Any:
    """Set one bit of `out` for each element where `lhs >= rhs`, low bit first, for `select`."""
def select(out: Any, mask: Any, lhs: Any, rhs: Any, tmp: Any) -> Any:
    """`out = lhs` where the bit of `mask` is set, and `rhs` elsewhere."""
def cast(out: Any, src: Any, *, mode: Any = RoundMode.CAST_ROUND) -> Any:
    """Convert to `out`'s dtype. By default ties round away from zero, and overflow saturates."""
def adds(out: Any, lhs: Any, rhs: Any) -> Any:
    """`add` with a scalar."""
def subs(out: Any, lhs: Any, rhs: Any) -> Any:
    """`sub` with a scalar."""
def muls(out: Any, lhs: Any, rhs: Any) -> Any:
    """`mul` with a scalar."""
def divs(out: Any, lhs: Any, rhs: Any) -> Any:
    """`div` with a scalar."""
def shls(out: Any, lhs: Any, rhs: Any) -> Any:
    """`shl` with a scalar."""
def shrs(out: Any, lhs: Any, rhs: Any) -> Any:
    """`shr` with a scalar."""
def maxs(out: Any, lhs: Any, rhs: Any) -> Any:
    """`maximum` with a scalar."""
def mins(out: Any, lhs: Any, rhs: Any) -> Any:
    """`minimum` with a scalar."""
def ands(out: Any, lhs: Any, rhs: Any) -> Any:
    """`and_` with a scalar."""
def sum(out: Any, src: Any, tmp: Any, *, dim: Any = 0) -> Any:
    """Sum, in the tile's own dtype, over `src`'s valid region. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def prod(out: Any, src: Any, tmp: Any, *, dim: Any = 0) -> Any:
    """Product, in the tile's own dtype, over `src`'s valid region. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def argmax(out: Any, src: Any, tmp: Any, *, dim: Any = 0) -> Any:
    """Position of the first largest value over `src`'s valid region. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def argmin(out: Any, src: Any, tmp: Any, *, dim: Any = 0) -> Any:
    """Position of the first smallest value over `src`'s valid region. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_add(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = src + scalar`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_sub(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = src - scalar`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_mul(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = src * scalar`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_div(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = src / scalar`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_max(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = max(src, scalar)`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_min(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = min(src, scalar)`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def expand_expdif(out: Any, src: Any, scalar: Any, *, dim: Any = 0) -> Any:
    """`out = exp(src - scalar)`, broadcasting the vector `scalar`. `dim=0` works along each row, with an `[R, 1]` DN vector; `dim=1` down each column, with a `[1, C]` one."""
def row_sum(out: Any, src: Any, tmp: Any) -> Any:
    """The sum of each row of `src`'s valid region."""
def col_sum(out: Any, src: Any, tmp: Any) -> Any:
    """The sum of each column of `src`'s valid region."""
def row_prod(out: Any, src: Any, tmp: Any) -> Any:
    """The product of each row of `src`'s valid region."""
def col_prod(out: Any, src: Any, tmp: Any) -> Any:
    """The product of each column of `src`'s valid region."""
def row_max(out: Any, src: Any, tmp: Any) -> Any:
    """The largest value of each row of `src`'s valid region."""
def col_max(out: Any, src: Any, tmp: Any) -> Any:
    """The largest value of each column of `src`'s valid region."""
def row_min(out: Any, src: Any, tmp: Any) -> Any:
    """The smallest value of each row of `src`'s valid region."""
def col_min(out: Any, src: Any, tmp: Any) -> Any:
    """The smallest value of each column of `src`'s valid region."""
def row_argmax(out: Any, src: Any, tmp: Any) -> Any:
    """The position of the first largest value of each row of `src`'s valid region."""
def col_argmax(out: Any, src: Any, tmp: Any) -> Any:
    """The position of the first largest value of each column of `src`'s valid region."""
def row_argmin(out: Any, src: Any, tmp: Any) -> Any:
    """The position of the first smallest value of each row of `src`'s valid region."""
def col_argmin(out: Any, src: Any, tmp: Any) -> Any:
    """The position of the first smallest value of each column of `src`'s valid region."""
def row_expand_add(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src + scalar`, with one value of `scalar` for each row."""
def col_expand_add(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src + scalar`, with one value of `scalar` for each column."""
def row_expand_sub(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src - scalar`, with one value of `scalar` for each row."""
def col_expand_sub(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src - scalar`, with one value of `scalar` for each column."""
def row_expand_mul(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src * scalar`, with one value of `scalar` for each row."""
def col_expand_mul(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src * scalar`, with one value of `scalar` for each column."""
def row_expand_div(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src / scalar`, with one value of `scalar` for each row."""
def col_expand_div(out: Any, src: Any, scalar: Any) -> Any:
    """`out = src / scalar`, with one value of `scalar` for each column."""
def row_expand_max(out: Any, src: Any, scalar: Any) -> Any:
    """`out = max(src, scalar)`, with one value of `scalar` for each row."""
def col_expand_max(out: Any, src: Any, scalar: Any) -> Any:
    """`out = max(src, scalar)`, with one value of `scalar` for each column."""
def row_expand_min(out: Any, src: Any, scalar: Any) -> Any:
    """`out = min(src, scalar)`, with one value of `scalar` for each row."""
def col_expand_min(out: Any, src: Any, scalar: Any) -> Any:
    """`out = min(src, scalar)`, with one value of `scalar` for each column."""
def row_expand_expdif(out: Any, src: Any, scalar: Any) -> Any:
    """`out = exp(src - scalar)`, with one value of `scalar` for each row."""
def col_expand_expdif(out: Any, src: Any, scalar: Any) -> Any:
    """`out = exp(src - scalar)`, with one value of `scalar` for each column."""
def row_expand(out: Any, src: Any) -> Any:
    """Fill each row of `out` with that row's value in `src`."""
def col_expand(out: Any, src: Any) -> Any:
    """Fill each column of `out` with that column's value in `src`."""
def expands(out: Any, scalar: Any) -> Any:
    """Fill the valid region of `out` with a scalar."""
def fill_index(out: Any, start: Any) -> Any:
    """Write `start, start + 1, ...` along the valid columns of the first row."""
def fillpad(out: Any, src: Any, *, mode: Any = FillPadMode.NORMAL) -> Any:
    """Copy the valid region of `src`, and fill the rest of `out` with `out`'s pad value."""
def transpose(out: Any, src: Any) -> Any:
    """Write the transpose of `src`'s valid region."""
def getval(container: Any, offset: Any) -> Any:
    """Read the element that lies `offset` elements into a UB tile or a tensor."""
def setval(container: Any, offset: Any, value: Any) -> Any:
    """Write the element that lies `offset` elements into a UB tile or a tensor."""
def set_validshape(tile: Any, shape: Any) -> Any:
    """Set the rows and columns that later ops use, of one tile or of every tile of a group."""
def valid_shape(tile: Any, *, axis: Any) -> Any:
    """Read a tile's valid rows or columns. It is written `tile.valid_shape[axis]`."""
def set_stride(tensor: Any, stride: Any) -> Any:
    """Set the row and column strides, in elements, of later copies. Offsets keep the old strides."""
def add_relu(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = max(lhs + rhs, 0)`. Overwrites `lhs`."""
def sub_relu(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = max(lhs - rhs, 0)`. Overwrites `lhs`."""
def add_relu_cast(out: Any, lhs: Any, rhs: Any, *, target_type: Any, mode: Any = RoundMode.CAST_ROUND) -> Any:
    """`out = cast(max(lhs + rhs, 0))`. Overwrites `lhs`."""
def sub_relu_cast(out: Any, lhs: Any, rhs: Any, *, target_type: Any, mode: Any = RoundMode.CAST_ROUND) -> Any:
    """`out = cast(max(lhs - rhs, 0))`. Overwrites `lhs`."""
def mul_cast(out: Any, lhs: Any, rhs: Any, *, target_type: Any, mode: Any = RoundMode.CAST_ROUND) -> Any:
    """`out = cast(lhs * rhs)`. Overwrites `lhs`."""
def mul_add_dst(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs * rhs + out`. Overwrites `lhs`."""
def fused_mul_add(out: Any, lhs: Any, rhs: Any) -> Any:
    """`out = lhs * out + rhs`. Overwrites `lhs`."""
def fused_mul_add_relu(out: Any, a: Any, b: Any) -> Any:
    """`out = max(a * out + b, 0)`. Overwrites `a`."""
def addc(out: Any, a: Any, b: Any, c: Any) -> Any:
    """`out = a + b + c`."""
def partadd(out: Any, src0: Any, src1: Any) -> Any:
    """`out = src0 + src1` where both sources are valid, and a copy of the valid one elsewhere."""
def partmul(out: Any, src0: Any, src1: Any) -> Any:
    """`out = src0 * src1` where both sources are valid, and a copy of the valid one elsewhere."""
def partmax(out: Any, src0: Any, src1: Any) -> Any:
    """`out = max(src0, src1)` where both sources are valid, and a copy of the valid one elsewhere."""
def partmin(out: Any, src0: Any, src1: Any) -> Any:
    """`out = min(src0, src1)` where both sources are valid, and a copy of the valid one elsewhere."""
def axpy(out: Any, src: Any, alpha: Any) -> Any:
    """`out += alpha * src`, rounded once."""
def quant(out: Any, src: Any, scale: Any, *, mode: Any = QuantMode.SYM, offset: Any = None) -> Any:
    """`out = saturate(round(src * scale) + offset)`, with one `scale` and `offset` for each row."""
def dequant(out: Any, src: Any, scale: Any, offset: Any) -> Any:
    """`out = (src - offset) * scale`, with one `scale` and `offset` for each row."""
def gather(out: Any, src: Any, idx: Any, tmp: Any = None, cmp_tmp: Any = None, *, cmp_mode: Any = 0, offset: Any = 0) -> Any:
    """`out = src.flat[idx]`. Given five tiles, each row of `out` lists the positions where `src` equals (with `cmp_mode=4`, exceeds) that row's entry of `idx`, and `tmp` gets the bytes listed."""
def gatherb(out: Any, src: Any, offsets: Any) -> Any:
    """Fill each 32-byte block of `out` from the byte of `src` that `offsets` gives."""
def gathermask(out: Any, src: Any, *, pattern_mode: Any) -> Any:
    """Take every second column of `src` (`pattern_mode` 1 and 2), every fourth (3 to 6), or all (7)."""
def scatter(out: Any, src: Any, idx: Any) -> Any:
    """Clear `out`, then `out.flat[idx] = src`."""
def sort32(dst: Any, src: Any, idx: Any, tmp: Any = None) -> Any:
    """Sort each 32 columns of `src`, largest first, into 8-byte records of a value and its `idx`."""
def mrgsort(dst: Any, src: Any, *, block_len: Any) -> Any:
    """Merge each four sorted lists of records, `block_len` elements long, into one."""
def mrgsort2(src0: Any, src1: Any, dst: Any, tmp: Any, src2: Any = None, src3: Any = None, *, exhausted: Any = False) -> Any:
    """Merge two to four sorted lists of records. With `exhausted`, stop when one of them runs out."""
def histogram(dst: Any, src: Any, idx: Any, *, is_msb: Any) -> Any:
    """Each row's running count of its highest bytes; or of the lowest, where the others equal `idx`."""
def set_mask_count() -> Any:
    """Read the vector mask as a count of elements. Tile ops ignore it on this chip."""
def set_mask_norm() -> Any:
    """Read the vector mask as one bit per element. Tile ops ignore it on this chip."""
def reset_mask() -> Any:
    """Set every bit of the vector mask. Tile ops ignore it on this chip."""
def set_vec_mask(mask_high: Any, mask_low: Any) -> Any:
    """Set the 128-bit vector mask, which `vf.get_mask_spr` reads. Tile ops ignore it on this chip."""
def set_saturation_flag(*, mode: Any, enable: Any) -> Any:
    """Turn saturation on or off. Here it acts on the `vf.astype` calls that follow, not on arithmetic."""
def get_saturation_flag(*, mode: Any) -> Any:
    """Whether that saturation is on."""
def set_ctrl_spr(start_bit: Any, end_bit: Any, value: Any) -> Any:
    """Write bits of the control register."""
def get_ctrl_spr(start_bit: Any, end_bit: Any) -> Any:
    """Read bits of the control register."""
def reset_ctrl_spr(start_bit: Any, end_bit: Any) -> Any:
    """Give bits of the control register their defaults."""
def get_spr() -> Any:
    """The bytes that squeezing stores have appended since `vf.clear_spr`."""
def get_cycle() -> Any:
    """The cycle counter. On `sim` it rises by one with each read, and is no time."""
def mark_stamp(pipe: Any, id: Any) -> Any:
    """A mark for the vendor's profiler. It does nothing here."""
def atomic_add(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old + value`, and give `old`."""
def atomic_sub(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old - value`, and give `old`."""
def atomic_max(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `max(old, value)`, and give `old`."""
def atomic_min(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `min(old, value)`, and give `old`."""
def atomic_and(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old & value`, and give `old`."""
def atomic_or(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old | value`, and give `old`."""
def atomic_xor(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old ^ value`, and give `old`."""
def atomic_exch(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `value`, and give `old`."""
def atomic_cas(tensor: Any, offset: Any, compare: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `value` if it equals `compare`, and give `old`."""
def atomic_inc(tensor: Any, offset: Any, limit: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old + 1`, or to 0 from `limit` on, and give `old`."""
def atomic_dec(tensor: Any, offset: Any, limit: Any) -> Any:
    """In one step, set the element `old` at `offset` to `old - 1`, or to `limit` from 0 and from above it, and give `old`."""
def atomic_load(tensor: Any, offset: Any) -> Any:
    """In one step, set the element `old` at `offset` to itself, and give `old`."""
def atomic_store(tensor: Any, offset: Any, value: Any) -> Any:
    """In one step, set the element `old` at `offset` to `value`."""
def dynamic_input_ptr(x: Any, i: Any, /) -> Any:
    """The address of tensor `i` of a list, which the host describes with `pl.make_list_tensor_desc`."""
def dynamic_input_dim(x: Any, i: Any, axis: Any, /) -> Any:
    """A size of tensor `i` of such a list."""
def printf(format_str: Any, *args: Any, loc: Any = False) -> Any:
    """Print scalars, as C's `printf` does."""
def pto_assert(condition: Any, format_str: Any = None, *args: Any, loc: Any = False) -> Any:
    """Print a message if the condition is false. The kernel goes on: follow it with `trap` to stop."""
def trap() -> Any:
    """Stop the kernel with an error."""
def dump_data(data: Any, offsets: Any = None, shapes: Any = None, *, workspace: Any = None, loc: Any = False, flag: Any = None, logical_order: Any = False) -> Any:
    """Print a tensor, a UB tile or an accumulator, or the window at `offsets` of size `shapes`."""
def ssbuf_store(struct_var: Any, offset: Any) -> Any:
    """Write a struct at a byte offset of the small buffer that the cores of a block share."""
def ssbuf_load(struct_var: Any, offset: Any) -> Any:
    """Read a struct from a byte offset of the small buffer that the cores of a block share."""
def make_tile(tile_type: Any, *, addr: Any = None, size: Any = None) -> Any:
    """One tile at the byte address `addr` of its memory space, or else where there is room.

    `auto_mutex` does not synchronise it."""
def make_tile_group(*, type: Any, addrs: Any = None, mutex_ids: Any = None, depth: Any = None, fwd_ids: Any = None, bwd_ids: Any = None) -> Any:
    """Tiles of one type that take turns: pick one with `.next()`, `.current()`, `.previous()` or `[i]`.

    `addrs` is one address for tiles that lie back to back, or one for each; without it they go where there
    is room. `mutex_ids` has an id, or a list of ids, for each tile; with "auto", or without it, give `depth`.
    `fwd_ids` and `bwd_ids` are the cross-core events with which the auto pipeline says that a tile is full,
    and that it is free again."""
def struct(name: Any, /, **fields: Any) -> Any:
    """A mutable record of scalars and of lists of scalars. Each field takes the type of its first value."""
def struct_array(size: Any, name: Any, /, **fields: Any) -> Any:
    """`size` structs with the same first values. The index may be a run-time value."""
def array(size: Any, /, *, dtype: Any) -> Any:
    """A mutable row of scalars, which every name for it shares. Write an element before you read it."""
def make_tuple(**fields: Any) -> Any:
    """An immutable record of any values, tiles and groups included."""
def constexpr(condition: Any, /) -> Any:
    """The condition of an `if`, refused unless it is known at compile time."""
def range(start: Any, stop: Any = None, step: Any = 1, /) -> Any:
    """The bounds of a run-time `for` loop. The step is positive, and the loop is not unrolled."""
def section_cube() -> Any:
    """`with pl.section_cube():` holds the code that only the cube core runs."""
def section_vector() -> Any:
    """`with pl.section_vector():` holds the code that only the vector cores run."""
def get_block_idx() -> Any:
    """This core's number: b on the cube of block b, 2b + s on its vector core s."""
def get_block_num() -> Any:
    """The number of blocks in the launch."""
def get_subblock_idx() -> Any:
    """Which of the block's two vector cores this is. 0 on the cube."""
def get_subblock_num() -> Any:
    """2 on the vector cores of a kernel with both kinds of section, else 1."""
def reinterpret(tile: Any, /, *, dtype: Any = None, shape: Any = None, layout: Any = None) -> Any:
    """The bytes of a tile, or of a group's tiles, under another dtype, shape or layout. Nothing is converted.

    The view shares the mutexes, and a group's turn. It has a valid shape of its own, which starts full."""
def gemm(acc: Any, l1a: Any, l1b: Any, *, l0a: Any, l0b: Any, init: Any = True, trans_a: Any = False, trans_b: Any = False, bias: Any = None, m: Any = None, n: Any = None, k: Any = None, splitn: Any = None, splitk: Any = None) -> Any:
    """`acc = l1a @ l1b` from two L1 tiles, or `acc += ...` with `init=False`.

    The factors pass through `l0a` and `l0b`, each a tile or a group whose next tile is taken. `m`, `n` and
    `k` narrow the product. `splitk` or `splitn` works through that axis in steps of that size."""
def gemm_mx(acc: Any, l1a: Any, l1b: Any, l1a_scale: Any, l1b_scale: Any, *, l0a: Any, l0b: Any, scale_a: Any, scale_b: Any, init: Any = True, trans_a: Any = False, trans_b: Any = False, m: Any = None, n: Any = None, k: Any = None) -> Any:
    """`gemm` for MX factors, whose scales pass from L1 through `scale_a` and `scale_b`. It does not split."""
def make_ptr(ptr: Any, dtype: Any = None) -> Any:
    """The address of a tensor or a pointer, as a pointer to `dtype`."""
def addptr(ptr: Any, offset: Any) -> Any:
    """The pointer `offset` elements further on. `ptr + offset` is the same."""
def make_tensor(ptr: Any, shape: Any, stride: Any = None, dtype: Any = None, *, depth: Any = None, fwd_ids: Any = None, bwd_ids: Any = None) -> Any:
    """A view of global memory. Sizes and strides count elements, and may be run-time values.

    With `depth` it is a ring for the auto pipeline: that many such views lie back to back, and a stage is
    handed the one of its task. `fwd_ids` and `bwd_ids` are as for a tile group."""
def tensor_view(tensor: Any, offset: Any, shape: Any) -> Any:
    """The part of a tensor that starts at `offset`: a position on each axis, or a number of elements."""
def init_output(tensor: Any, *, offset: Any = 0, size: Any, value: Any = 0) -> Any:
    """Sets `size` elements of a tensor, from element `offset` on, to `value`. Other cores are not waited for.

    It uses 8 KiB of UB after the tiles that are declared so far, so call it before any tile is in use."""
def min(lhs: Any, rhs: Any, /) -> Any:
    """The smaller of two scalars."""
def max(lhs: Any, rhs: Any, /) -> Any:
    """The larger of two scalars."""
def const(value: Any, dtype: Any, /) -> Any:
    """A number as a constant of the given dtype."""
def astype(x: Any, dtype: Any, /) -> Any:
    """A scalar as another dtype. As in C, a float is truncated to an integer, and an integer wraps."""
def scalar_abs(x: Any, /) -> Any:
    """The absolute value of a scalar."""
def floor(x: Any, /) -> Any:
    """A scalar rounded down to a whole number, in its own dtype."""
def ceil(x: Any, /) -> Any:
    """A scalar rounded up to a whole number, in its own dtype."""
def ceildiv(lhs: Any, rhs: Any, /) -> Any:
    """`lhs / rhs`, rounded up."""
load_module = pto_inductor.language.modules.load_module
