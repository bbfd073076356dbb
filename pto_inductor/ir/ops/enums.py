"""The vendor's option enums, name for name."""

from enum import Enum, IntEnum, auto


class ReluPreMode(Enum):
    NormalRelu = auto()


class AtomicType(Enum):
    AtomicNone = auto()
    AtomicAdd = auto()


class STPhase(Enum):
    """How a read of the accumulator uses the unit flag. `Final` clears it."""

    Unspecified = auto()
    Partial = auto()
    Final = auto()


class AccPhase(Enum):
    """How a matmul uses the unit flag. `Final` sets it."""

    Unspecified = auto()
    Partial = auto()
    Final = auto()


class AccToVecMode(Enum):
    """Which vector core receives an accumulator, or along which axis both share it."""

    SingleModeVec0 = auto()
    SingleModeVec1 = auto()
    DualModeSplitM = auto()
    DualModeSplitN = auto()


class RoundMode(Enum):
    """`CAST_RINT` rounds ties to even, as PyTorch does. `CAST_ROUND` rounds them away from zero."""

    CAST_NONE = auto()
    CAST_RINT = auto()
    CAST_ROUND = auto()
    CAST_FLOOR = auto()
    CAST_CEIL = auto()
    CAST_TRUNC = auto()
    CAST_ODD = auto()


class QuantMode(Enum):
    SYM = auto()
    ASYM = auto()


class FillPadMode(Enum):
    NORMAL = auto()
    EXPAND = auto()
    INPLACE = auto()


class CrossCoreSyncMode(Enum):
    INTER_BLOCK = auto()
    INTER_SUBBLOCK = auto()
    INTRA_BLOCK = auto()
    UNICAST_BLOCK = auto()


class SyncCoreType(Enum):
    AIV_ONLY = auto()
    AIC_ONLY = auto()
    MIX = auto()


class SyncAllMode(Enum):
    HARD = auto()
    SOFT = auto()


class CacheLine(Enum):
    SINGLE_CACHE_LINE = auto()
    ENTIRE_DATA_CACHE = auto()


class DcciDst(Enum):
    AUTO = auto()
    CACHELINE_OUT = auto()
    CACHELINE_UB = auto()
    CACHELINE_ALL = auto()
    CACHELINE_ATOMIC = auto()


class SaturationFlagMode(Enum):
    """The values are the flags' bits in the control register."""

    FLOAT = 48
    FLOAT8 = 50
    INT = 53
    CAST = 59


class HF32RoundMode(IntEnum):
    NEAREST_AWAY = 0
    NEAREST_EVEN = 1


class TLoadL2Hint(Enum):
    NormalFirstVictim = auto()
    NormalLastVictim = auto()
    NormalPersistent = auto()
    NotAllocKeep = auto()
    NotAllocClean = auto()
    NotAllocDrop = auto()


class TStoreL2Hint(Enum):
    NormalFirstVictim = auto()
    NormalLastVictim = auto()
    NormalPersistent = auto()
    NotAllocClean = auto()
