from pto_inductor.ir.mutex import insert_mutexes
from pto_inductor.ir.nodes import Op, VectorFunction, walk
from tests.language.support import FLOATS, kernel

BEFORE = """
@pl.vector_function
def peek(used, unused):
    value = vf.load_align(used, 0)

def one(space, address, mutex_id):
    return pl.make_tile_group(type=kind(64, 64, pl.DT_FP32, space), addrs=address, mutex_ids=[mutex_id])[0]
"""


def locks(body, **options):
    parsed = insert_mutexes(kernel(body, FLOATS, before=BEFORE, **options).parse())
    holders = [each for each in walk(parsed.body) if isinstance(each, Op | VectorFunction)]
    return [[tile.slots[0].mutex_ids[0] for tile in each.locks] for each in holders]


def test_ops_lock_each_tile_of_a_group_once():
    body = """
    a, b = one(Space.Vec, 0, 3), one(Space.Vec, 0x4000, 4)
    lone = pl.make_tile(kind(64), addr=0x8000)
    pl.set_validshape(a, [n, n])
    pl.add(a, a, b)
    pl.add(lone, lone, b)
    peek(a, b)
    """
    assert locks(body) == [[], [3, 4], [4], [3, 4], []]
    assert not any(locks(body, options="auto_mutex=False"))


def test_phase_replaces_the_accumulators_mutex():
    body = """
    acc, left, right = one(Space.Acc, 0, 0), one(Space.Left, 0, 1), one(Space.Right, 0, 2)
    pl.matmul(acc, left, right)
    pl.matmul(acc, left, right, phase=pl.AccPhase.Final)
    pl.store(x, acc, [0, 0], phase=pl.STPhase.Final)
    """
    assert locks(body, section="cube") == [[0, 1, 2], [1, 2], []]
