"""Damages kernels at random, in the ways that people do and in some that they do not."""

import ast
import copy
import random
import re
from pathlib import Path

import pto_inductor.language as pl

TUTORIAL = Path(__file__).parents[2] / "examples" / "tutorial"


def _listed(text):
    return [item.strip() for item in text.split(";")]


EXPRESSIONS = _listed("""
    0; 1; -1; 2; 7; 16; 33; 64; 4096; 2**40; 2**70; 0.5; 1e999; 1j; True; None; ...; 'text'; b'x'; []; ();
    [0]; [0, 0, 0]; [[1], [2]]; {}; {1}; pl; vf; len; pl.range(3); pl.DT_FP16; pl.DT_INT4; pl.NZ;
    pl.section_cube(); pl.get_block_idx(); pl.struct('S', v=[1, 2]); pl.struct_array(2, 'S', v=0.5);
    pl.make_tuple(v=1); lambda: 0; pl.const(3, pl.DT_UINT8); pl.const(1.5, pl.DT_FP16); f'{1}';
    pl.get_block_num() / 2
""")
WRAPPERS = _listed("""
    -X; ~X; not X; X + 1; 1 - X; X * X; X / 2; X // 0; X % X; X << X; X ** X; X @ X; X[0]; X[X]; X[0, 0];
    X[1:]; X[:2, 8:]; X.shape; X.next(); X.v; X.valid_shape[0]; X(); X(X); (X, X); [*X]; X < X; X is None;
    X in (1, 2); 1 in X; X and X; X if pl.get_block_idx() else 1; X if X else X;
    (X, 1)[pl.get_block_idx()]; min(X, 2); len(X); int(X); [X for i in range(2)]; [i for i in X];
    pl.make_ptr(X); pl.make_tensor(X, [X]); pl.constexpr(X); pl.const(X, X); pl.struct('S', v=X);
    pl.range(X); pl.TileType(X, X); pl.printf('%d', X); pl.dump_data(X)
""")
BLOCKS = (
    "if pl.get_block_idx(): pass",
    "for extra in pl.range(2): pass",
    "while pl.get_block_idx() > 9: pass",
    "with pl.section_cube(): pass",
    "with pl.section_vector(): pass",
)
STATEMENTS = _listed("""
    return; return X; break; continue; X; N = X; N += X; N, N = X; N[0] = X; N.v = X; del N; assert X
""")


def tutorial_kernels():
    """The tutorial's programs, without their launches and under the vendor's module name."""
    sources = []
    for path in sorted(TUTORIAL.glob("*.py")):
        tree = ast.parse(path.read_text().replace("pto_inductor.language", "pypto_pro.language"))
        last = max(index for index, node in enumerate(tree.body) if isinstance(node, ast.FunctionDef))
        sources.append(ast.unparse(ast.Module(tree.body[: last + 1], [])))
    return sources


def _siblings(name):
    """Names that could stand where the attribute `name` does."""
    owners = [pl.Vf, pl.system, pl.MemorySpace, pl.PipeType, pl.AccToVecMode]
    families = [[each for each in dir(owner) if not each.startswith("_")] for owner in owners]
    families += [
        [each for each in pl.__all__ if test(each)] for test in (lambda n: n[:3] == "DT_", str.islower)
    ]
    return next((family for family in reversed(families) if name in family), ["ND", "DN", "NZ", "ZN", "next"])


def mutate(source, seed):
    rng = random.Random(seed)
    tree = ast.parse(source)
    for _ in range(rng.choice((1, 1, 2, 3))):
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        function = rng.choices(functions, [len(list(ast.walk(each))) for each in functions])[0]
        inside = [function, *(node for statement in function.body for node in ast.walk(statement))]
        names = [node.id for node in inside if isinstance(node, ast.Name)] or ["pl"]
        places = [
            (parent, field, index if isinstance(value, list) else None, child)
            for parent in inside
            for field, value in ast.iter_fields(parent)
            if (parent is not function or field == "body") and not isinstance(parent, ast.JoinedStr)
            for index, child in enumerate(value if isinstance(value, list) else [value])
            if isinstance(child, ast.stmt | ast.keyword)
            or (isinstance(child, ast.expr) and not isinstance(getattr(child, "ctx", None), ast.Store))
        ]
        parent, field, index, child = rng.choice(places)
        replacements = _replacements(rng, child, names)
        if index is not None:
            getattr(parent, field)[index : index + 1] = replacements
        elif replacements:
            setattr(parent, field, replacements[0])
    return ast.unparse(ast.fix_missing_locations(tree))


def _replacements(rng, node, names):
    name, roll = rng.choice(names), rng.random()
    if isinstance(node, ast.keyword):
        return rng.choice([[], [node], [ast.keyword(name, node.value)]])
    if isinstance(node, ast.stmt):
        block = ast.parse(rng.choice(BLOCKS)).body[0]
        block.body = [node]
        fillers = {"N": name, "X": rng.choice([*names, *EXPRESSIONS])}
        text = re.sub(r"\b[NX]\b", lambda found: fillers[found[0]], rng.choice(STATEMENTS))
        return rng.choice(
            [[ast.Pass()], [node, copy.deepcopy(node)], [block], [node, ast.parse(text).body[0]]]
        )
    if isinstance(node, ast.Attribute) and roll < 0.8:
        return [ast.Attribute(node.value, rng.choice(_siblings(node.attr)), ast.Load())]
    if roll < 0.35:
        return [ast.Name(name, ast.Load())]
    if roll < 0.65 or isinstance(node, ast.Slice | ast.Starred) or ":" in ast.unparse(node):
        return [ast.parse(rng.choice(EXPRESSIONS)).body[0].value]
    text = rng.choice(WRAPPERS).replace("X", f"({ast.unparse(node)})")
    return [ast.parse(text).body[0].value] if roll < 0.95 else []
