"""Draws small programs of matmuls, reductions, views, integers, steps and hooks, on awkward layouts.

For a long run: `python -m tests.graphs.random_graphs FIRST_SEED COUNT [sim] [cpu]`.
"""

import random
import sys
import traceback

import torch
import torch.nn.functional as F

from tests.graphs.harness import Inaccurate, check

DRAWS = 16
SIZES = (1, 2, 3, 4, 6, 8, 12, 15, 16, 17, 33)
UNARY = (
    "-{0}",
    "{0}.abs()",
    "{0}.tanh()",
    "{0}.sigmoid()",
    "{0}.relu()",
    "F.gelu({0})",
    "F.gelu({0}, approximate='tanh')",
    "F.silu({0})",
    "F.softplus({0})",
    "F.elu({0})",
    "{0} * 0.5",
    "{0} / 3",
    "1 - {0}",
    "{0} ** 2",
    "({0}.abs() + 1).log()",
    "({0} * {0} + 1).rsqrt()",
    "{0}.clamp(-1, 2).exp()",
    "{0}.clone()",
    "{0}.contiguous()",
)
BINARY = ("{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / ({1}.abs() + 1)", "torch.maximum({0}, {1})")
ALONG_A_DIMENSION = (
    "{0}.softmax({1})",
    "{0}.log_softmax({1})",
    "{0}.logsumexp({1}, {2})",
    "{0}.sum({1}, {2})",
    "{0}.mean({1}, {2})",
    "{0}.amax({1}, {2})",
    "{0} - {0}.mean({1}, True)",
    "{0}.cumsum({1})",
    "{0}.var({1}, correction=0, keepdim={2})",
    "{0}.amin({1}, {2})",
    "{0} - {0}.mean(list(range(0, {0}.dim(), 2)), True)",
)
# These give eager's very bits, so a step may follow them.
EXACT = (
    "{0} * 0.37",
    "{0} / 7",
    "{0} * 5 + 0.3",
    "({0} * 3).abs() - 1",
    "{0} * {0} - {0}",
    "{0}.half().to({0}.dtype) * 9",
    "({0} - {0}.bfloat16().to({0}.dtype)) * 300",
)
STEPS = (
    "{0}.floor()",
    "{0}.ceil()",
    "{0}.round()",
    "{0}.trunc()",
    "{0}.sign()",
    "({0} > 0.5)",
    "({0} == 0)",
    "({0} > 0).float().cumsum(-1).long()",
)
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
ON_INTEGERS = (
    "{0} + {1}",
    "{0} - {1} * 3",
    "{0} * {1}",
    "{0} // 7",
    "{0} // 8",
    "{0} % 5",
    "torch.div({0}, 3, rounding_mode='trunc')",
    "{0} & {1}",
    "{0} ^ ({1} >> 2)",
    "~{0} << 3",
    "-{0}.abs()",
    "torch.maximum({0}, {1})",
    "torch.where({0} < {1}, {0}, 11)",
    "{0} * ({1} > 100)",
)
HOOKS = ("gradient * 0.5", "gradient.clamp(-0.5, 0.5)", "gradient + 1", "-gradient")
# Sizes this small would never be split, and most would fit one tile.
PINS = (
    {},
    {},
    {},
    {"tile": {"m": 16, "n": 16}},
    *({"split": each} for each in ("columns", "depth", "product")),
)
# A pinned option has even small kernels built on cpu.
TARGETS = {"sim": {"target": "sim"}, "cpu": {"target": "cpu", "preload": 1}}


class Program:
    """Source text, so that a failure prints as something that can be pasted."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.dtype = self.random.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
        self.grad = self.random.random() < 0.3
        self.dynamic = self.random.random() < 0.1
        self.inputs, self.lines, self.values = {}, [], {"torch": torch, "F": F}
        self.results = [self._input(self._sizes(self.random.randint(2, 4)))]
        self.also_returned = []
        weights = {self._unary: 4, self._binary: 4, self._reduction: 3, self._view: 5, self._matmul: 3}
        weights |= {self._attention: 1.5, self._mask: 1, self._step: 1.5, self._integers: 2, self._cast: 1}
        for step in self.random.choices(list(weights), weights.values(), k=self.random.randint(2, 9)):
            recent = self.results[-1] if self.random.random() < 0.8 else self.random.choice(self.results)
            self._add(step(recent, list(self.values[recent].shape)))
        returned = {self.results[-1], *self.random.sample(self.results[1:], self.random.randint(0, 1))}
        body = [*self.lines, f"return {', '.join([*sorted(returned), *self.also_returned])}"]
        self.source = f"def program({', '.join(self.inputs)}):\n" + "".join(f"    {line}\n" for line in body)

    def check(self, **options):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        dynamic, options = self.dynamic or None, options | PINS[self.seed % len(PINS)]
        # A cast also rounds the gradient, whose last digit may be another than eager's.
        narrow = [getattr(torch, name) for name in ("bfloat16", "half") if f".{name}()" in self.source]
        options["precision"] = narrow[0] if self.grad and narrow else None
        return check(namespace["program"], self._make_inputs, grad=self.grad, dynamic=dynamic, **options)

    def _make_inputs(self):
        return [self._tensor(*layout) for layout in self.inputs.values()]

    def _numbers(self, shape, dtype):
        if dtype.is_floating_point:
            return torch.randn(shape).to(dtype)
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)

    def _tensor(self, shape, dtype, order, step, start):
        stored = [shape[dim] for dim in order]
        if not stored:
            return self._numbers((), dtype)
        padded = self._numbers((*stored[:-1], stored[-1] * step + start), dtype)
        return padded[..., start::step].permute(*(order.index(dim) for dim in range(len(shape))))

    def _sizes(self, count):
        return [self.random.choice(SIZES[:5] if count - dim > 2 else SIZES) for dim in range(count)]

    def _input(self, shape, dtype=None):
        name, order = f"x{len(self.inputs)}", list(range(len(shape)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        spacing = self.random.choice([(1, 0)] * 5 + [(1, 3), (2, 1)])
        self.inputs[name] = (shape, dtype or self.dtype, order, *spacing)
        self.values[name] = self._tensor(*self.inputs[name])
        return name

    def _let(self, expression):
        name = f"t{len(self.lines)}"
        self.values[name] = eval(expression, self.values)
        self.lines.append(f"{name} = {expression}")
        return name

    def _add(self, expression):
        self.results.append(self._maybe_hooked(self._let(expression), 0.1))

    def _maybe_hooked(self, name, chance):
        if self.grad and self.random.random() < chance:
            # A copy: eager sees a view and its base as two tensors to hook, but `contiguous()` as one.
            name, hook = self._let(f"{name} * 1"), self.random.choice(HOOKS)
            # Older torch calls the hook of an unused value too, with no gradient.
            self.lines.append(f"{name}.register_hook(lambda gradient: None if gradient is None else {hook})")
        return name

    def _broadcast_input(self, shape, dtype=None):
        kept = shape[self.random.randint(0, len(shape)) :] if self.random.random() < 0.5 else shape
        return self._input([size if self.random.random() < 0.8 else 1 for size in kept], dtype)

    def _broadcasting(self, shape):
        """An earlier result of this shape, or a new input that broadcasts to it."""
        alike = [name for name in self.results if list(self.values[name].shape) == shape]
        if alike and self.random.random() < 0.4:
            return self.random.choice(alike)
        return self._broadcast_input(shape)

    def _exact(self, shape):
        name = self._broadcast_input(shape)
        for formula in self.random.choices(EXACT, k=self.random.randint(1, 2)):
            name = self._let(formula.format(name))
        return name

    def _step(self, x, shape):
        step = self._let(self.random.choice(STEPS).format(self._exact(shape)))
        self.also_returned += [step] * (self.random.random() < 0.3)
        return self.random.choice(["{0} + {1}", "{0} * {1}", "torch.where({1} != 0, {0}, 0.5)"]).format(
            x, step
        )

    def _integers(self, x, shape):
        """Of any width and over their whole range, so that they wrap."""

        def dtype():
            return getattr(torch, self.random.choice(INTEGERS))

        if self.random.random() < 0.3:
            whole = self._let(f"({self._exact(shape)} * 9).clamp(0, 127).to({dtype()})")
        else:
            whole = self._broadcast_input(shape, dtype())
        for formula in self.random.choices(ON_INTEGERS, k=self.random.randint(1, 3)):
            whole = self._let(formula.format(whole, self._broadcast_input(shape, dtype())))
            if self.random.random() < 0.3:
                whole = self._let(f"{whole}.to({dtype()})")
        self.also_returned += [whole] * (self.random.random() < 0.5)
        return self.random.choice(["{0} + ({1} % 9).to({0}.dtype) / 4", "{0} * ({1} > 5)"]).format(x, whole)

    def _cast(self, x, shape):
        """Through a wider type, or a narrower one where that cannot round a last digit another way."""
        if self.random.random() < 0.5:
            return f"({self.random.choice(UNARY).format(f'{x}.float()')}).to({x}.dtype)"
        return f"{x} + {self._exact(shape)}.{self.random.choice(['half', 'bfloat16'])}().to({x}.dtype)"

    def _unary(self, x, shape):
        return self.random.choice(UNARY).format(x)

    def _binary(self, x, shape):
        return self.random.choice(BINARY).format(*self.random.sample([x, self._broadcasting(shape)], 2))

    def _reduction(self, x, shape):
        if not shape:
            return f"{x}.sum()"
        if shape[-1] > 3 and self.random.random() < 0.25:
            norm = self.random.choice(["layer_norm", "rms_norm"])
            return f"F.{norm}({x}, {shape[-1:]}, {self._input(shape[-1:])}, eps=0.1)"
        dim = -1 if self.random.random() < 0.6 else self.random.randrange(len(shape))
        if self.random.random() < 0.15:  # indices are a step, so they are taken of exact values
            extreme = self._let(
                f"{self._exact(shape)}.expand({shape}).{self.random.choice(['max', 'min'])}({dim}, True)"
            )
            self.also_returned.append(f"{extreme}.indices")
            return f"{x} + {extreme}.values"
        return self.random.choice(ALONG_A_DIMENSION).format(x, dim, self.random.random() < 0.5)

    def _view(self, x, shape):
        if not shape:
            return f"{x}[None]"
        dim, other = self.random.randrange(len(shape)), self.random.randrange(len(shape))
        size, start = shape[dim], self.random.randrange(shape[dim])
        factor = self.random.choice([each for each in range(1, size + 1) if size % each == 0])
        choices = [
            f"{x}.transpose({dim}, {other})",
            f"{x}.flatten({min(dim, other)}, {max(dim, other)})",
            f"{x}.narrow({dim}, {start}, {self.random.randint(1, size - start)})",
            f"{x}.select({dim}, {start})",
            f"{x}[..., ::2]",
            f"{x}.reshape({self.random.sample(shape, len(shape))})",
            f"{x}.chunk(2, {dim})[-1]",
            f"torch.cat([-{x}, {x}], {dim})",
        ]
        if len(shape) < 5:
            choices += [
                f"{x}.unflatten({dim}, ({factor}, -1))",
                f"{x}.unsqueeze({dim}).expand({[*shape[:dim], 3, *shape[dim:]]})",
            ]
        return self.random.choice(choices)

    def _matmul(self, x, shape):
        if len(shape) < 2:
            return f"{x}[None]"
        size, scale = self.random.choice(SIZES), round(shape[-1] ** -0.5, 2)
        batch = self.random.choice([[], shape[:-2], [self.random.choice([1, each]) for each in shape[:-2]]])
        kind = self.random.randrange(4)
        if kind == 0:
            return f"F.linear({x}, {self._input([size, shape[-1]])}, {self._input([size])}) * {scale}"
        if kind == 1:
            return f"{self._input([*batch, size, shape[-2]])} @ {x} * {scale}"
        return (
            f"{x} @ {x}.mT * {scale}"
            if kind == 2
            else f"{x} * {scale} @ {self._input([*batch, shape[-1], size])}"
        )

    def _attention(self, x, shape):
        if len(shape) < 2:
            return f"{x}[None]"
        keys, width = self._sizes(2)
        key, value = (self._input([*shape[:-2], keys, each]) for each in (shape[-1], width))
        if self.random.random() < 0.4:
            return (
                f"F.scaled_dot_product_attention({x}, {key}, {value}, is_causal={self.random.random() < 0.5})"
            )
        scores = self.random.choice(UNARY).format(f"({x} @ {key}.mT * 0.25)")
        scores = self._maybe_hooked(self._let(f"{scores} + {self._broadcasting([*shape[:-1], keys])}"), 0.2)
        if self.random.random() < 0.6:
            return f"{self._maybe_hooked(self._let(f'{scores}.softmax(-1)'), 0.3)} @ {value}"
        weights = self._maybe_hooked(self._let(f"({scores} - {scores}.amax(-1, True)).exp()"), 0.3)
        return f"({weights} @ {value}) / {weights}.sum(-1, True)"

    def _mask(self, x, shape):
        if len(shape) < 2:
            return f"{x}[None]"
        gap = f"(torch.arange({x}.shape[-2])[:, None] - torch.arange({x}.shape[-1]))"
        return self.random.choice(
            [f"{x}.tril(1)", f"{x}.masked_fill({gap} % 3 == 1, -2.0)", f"{x} + {gap}.abs().to({x}.dtype) / 8"]
        )


def _passes(program, target):
    try:
        try:
            run = program.check(**TARGETS[target])
        except Inaccurate as error:
            # Where terms cancel, both results are rounding noise, and eager's can be tiny by chance.
            run = program.check(draws=DRAWS, **TARGETS[target])
            print(f"seed {program.seed} on {target}: {error}, but within the bound over {DRAWS} draws")
    except Exception as error:
        print(
            f"seed {program.seed} on {target}, grad={program.grad}, dynamic={program.dynamic}", program.inputs
        )
        print(program.source, *traceback.format_exception(getattr(error, "inner_exception", error))[-2:])
        return False, 0
    return True, len(run.forms)


def main(first, count, *targets):
    failures = launches = 0
    for done, seed in enumerate(range(int(first), int(first) + int(count)), 1):
        passed, launched = zip(*(_passes(Program(seed), each) for each in targets or TARGETS), strict=True)
        failures, launches = failures + (not all(passed)), launches + sum(launched)
        if done % 25 == 0 or done == int(count):
            print(f"{failures} of {done} graphs failed, in {launches} launches", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
