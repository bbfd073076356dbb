"""Measured speed on this CPU, beside eager, Inductor, SDPA and FlexAttention.

python bench/speed.py [GROUP ...] [--awkward] [--chart FILE]
"""

import argparse
import functools

import torch
import torch.nn.functional as F
import workloads
from measuring import (
    geometric_mean,
    inductor,
    keep_freed_memory,
    median_seconds,
    ours,
    print_table,
    require_kernels,
)

from pto_inductor.targets import cpu
from pto_inductor.targets.cpu.peak import peak_flops

READING = "reading"
ONNX_MINILM = "Xenova/all-MiniLM-L6-v2"
MODELS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", (8, 256)),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", (1, 512)),
    "ViT-base": ("google/vit-base-patch16-224", "AutoModelForImageClassification", None),
}


def compare(calls, seconds=3.0, tolerance=2e-4, least_rounds=7):
    """Checks our answer against the first peer's, then times them all."""
    expected = next(call for name, call in calls.items() if name != "pto")()
    actual = require_kernels(calls["pto"])
    for got, wanted in zip(*(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())
    return median_seconds(calls, seconds, least_rounds)


@torch.no_grad()
def kernel_group(make, awkward):
    for workload in make(awkward):
        torch._dynamo.reset()
        function = workload.function
        functions = {
            "pto": ours(function),
            "eager": function,
            "Inductor": inductor(function),
            **workload.rewritten,
        }
        calls = {name: functools.partial(each, *workload.inputs) for name, each in functions.items()}
        yield workload.name, workload.flops, compare(calls)


def training_group(awkward):
    for workload in workloads.attention_group(awkward):
        torch._dynamo.reset()
        qkv, fixed = [each.clone().requires_grad_() for each in workload.inputs[:3]], workload.inputs[3:]
        tangent = torch.randn_like(qkv[0])

        def step(function, qkv=qkv, fixed=fixed, tangent=tangent):
            return torch.autograd.grad(function(*qkv, *fixed), qkv, tangent)

        functions = {
            "pto": ours(workload.function),
            "eager": workload.function,
            "Inductor": inductor(workload.function),
        }
        if "SDPA" in workload.rewritten:
            functions["SDPA"] = workload.rewritten["SDPA"]
        calls = {name: functools.partial(step, each) for name, each in functions.items()}
        yield workload.name, 3.5 * workload.flops, compare(calls)


def fine_tuning_group(precision, awkward):
    torch._dynamo.reset()
    model, step = workloads.fine_tuning(precision, 1003 if awkward else 1024)
    forwards = {"pto": ours(model), "eager": model, "Inductor": inductor(model)}
    calls = {name: functools.partial(step, each) for name, each in forwards.items()}
    tolerance = 0.2 if workloads.PRECISIONS[precision] else 2e-3
    yield f"SmolLM2-135M, {precision}", None, compare(calls, tolerance=tolerance, least_rounds=5)


@torch.no_grad()
def generation_group(awkward):
    """`reading` sums as many bytes as the weights have. It is a limit, and no peer."""
    for weights in workloads.DECODED:
        torch._dynamo.reset()
        model, step = workloads.decoding_step(weights, 251 if awkward else 256)
        forwards = {"pto": ours(model), "eager": model, "Inductor": inductor(model)}
        calls = {name: functools.partial(step, each) for name, each in forwards.items()}
        calls[READING] = torch.ones(workloads.weight_bytes(model) // 4).sum
        times = compare(calls, seconds=5, tolerance=2e-4 if weights == "fp32" else 0.05)
        yield f"SmolLM2-135M, {weights}", None, times


@torch.no_grad()
def model_group(awkward):
    """Each backend is timed with both attention settings, and keeps its faster one."""
    import transformers

    for name, (path, kind, shape) in MODELS.items():
        torch._dynamo.reset()
        if shape:
            batch, length = (shape[0] - shape[0] // 8, shape[1] - 7) if awkward else shape
            inputs = {"input_ids": torch.randint(1000, 20000, (batch, length))}
        else:
            inputs = {"pixel_values": torch.randn(1 + 2 * awkward, 3, 224, 224)}
        calls = {}
        for setting in ("sdpa", "eager"):
            model = getattr(transformers, kind).from_pretrained(path, attn_implementation=setting).eval()
            model.config.use_cache = False

            def forward(model=model, inputs=inputs):
                return model(**inputs)[0]

            suffix = "" if setting == "sdpa" else "*"
            calls |= {
                f"eager{suffix}": forward,
                f"Inductor{suffix}": inductor(forward),
                f"pto{suffix}": ours(forward),
            }
        times = compare(calls, seconds=15)
        yield name, None, {peer: min(times[peer], times[f"{peer}*"]) for peer in ("pto", "eager", "Inductor")}


@torch.no_grad()
def encoder_group(awkward):
    """All with frozen weights. Inductor keeps the better of two sets of options."""
    import onnxruntime
    import transformers
    from huggingface_hub import hf_hub_download

    model = transformers.AutoModel.from_pretrained(MODELS["MiniLM"][0]).eval()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads then spin during a run, as torch's do, but not into the next backend's.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MINILM, "onnx/model.onnx"), settings)
    for shape in ((7, 249), (1, 23)) if awkward else ((8, 256), (1, 24)):
        torch._dynamo.reset()
        ids = torch.randint(1000, 20000, shape)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": ids * 0}
        arrays = {name: each.numpy() for name, each in inputs.items()}

        def forward(inputs=inputs):
            return model(**inputs)[0]

        calls = {"eager": forward, "pto": ours(forward, freezing=True)}
        calls["ONNX Runtime"] = functools.partial(session.run, None, arrays)
        for name, more in {"Inductor": {}, "Inductor*": {"max_autotune": True, "cpp_wrapper": True}}.items():
            with torch._inductor.config.patch(freezing=True, **more):  # Dynamo reads it too
                calls[name] = torch.compile(forward, dynamic=False, options={"freezing": True, **more})
                calls[name]()
        times = compare(calls, seconds=10)
        times["Inductor"] = min(times["Inductor"], times.pop("Inductor*"))
        yield f"MiniLM, {shape[0]} × {shape[1]}", None, times


@torch.no_grad()
def half_group(awkward):
    """The peer here is our own fp32 kernel."""
    (workload, *_) = workloads.attention_group(awkward)
    for dtype in (torch.bfloat16, torch.float16):
        narrow = [each.to(dtype) for each in workload.inputs]
        calls = {
            "pto": functools.partial(ours(workload.function), *narrow),
            "pto in fp32": functools.partial(ours(workload.function), *workload.inputs),
        }
        expected = F.scaled_dot_product_attention(*(each.float() for each in narrow))
        torch.testing.assert_close(require_kernels(calls["pto"]).float(), expected, rtol=0, atol=4e-3)
        yield str(dtype).removeprefix("torch."), workload.flops, median_seconds(calls)


GROUPS = {
    "attention": functools.partial(kernel_group, workloads.attention_group),
    "decoding": functools.partial(kernel_group, workloads.decoding_group),
    "matmul": functools.partial(kernel_group, workloads.matmul_group),
    "training": training_group,
    "fine-tuning": functools.partial(fine_tuning_group, "fp32"),
    "autocast": functools.partial(fine_tuning_group, "bf16 autocast"),  # slow without bf16 instructions
    "generation": generation_group,
    "encoders": encoder_group,
    "half": half_group,
    "models": model_group,
}


def best_peer(times):
    return min(seconds for name, seconds in times.items() if name not in ("pto", READING))


def report(group, results, peak):
    peers = [peer for peer in dict.fromkeys(peer for *_, times in results for peer in times) if peer != "pto"]
    rows = [
        [
            name,
            f"{times['pto'] * 1e3:.1f}",
            f"{flops / times['pto'] / peak:.0%}" if flops else "",
            *(f"{times[peer] / times['pto']:.2f}×" if peer in times else "" for peer in peers),
            f"{best_peer(times) / times['pto']:.2f}×",
        ]
        for name, flops, times in results
    ]
    if len(results) > 1:
        ratios = [[times.get(peer, 0) / times["pto"] for *_, times in results] for peer in peers]
        ratios.append([best_peer(times) / times["pto"] for *_, times in results])
        rows.append(
            [
                "geometric mean",
                "",
                "",
                *(f"{geometric_mean(each):.2f}×" if all(each) else "" for each in ratios),
            ]
        )
    print_table([group, "pto, ms", "Of FMA peak", *(f"vs {peer}" for peer in peers), "vs the best"], rows)


def save_chart(results, path):
    import matplotlib.pyplot as plt

    rows = [
        (f"{group}: {name}", times)
        for group, each in results.items()
        if group != "half"
        for name, _, times in each
    ]
    figure, axes = plt.subplots(figsize=(7, 0.3 * len(rows) + 1), layout="constrained")
    bars = axes.barh(
        [name for name, _ in rows], [best_peer(times) / times["pto"] for _, times in rows], color="#3b75af"
    )
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Measured speed, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--awkward", action="store_true", help="use nearby sizes that no tile divides")
    parser.add_argument("--chart", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group {', '.join(unknown)}: choose from {', '.join(GROUPS)}")
    keep_freed_memory()
    torch.manual_seed(0)
    peak = peak_flops()
    print(*(f"{name}: {value}" for name, value in cpu.describe().items()), sep="\n")
    print(f"FMA peak: {peak / 1e9:.0f} GFLOP/s\n")
    results = {}
    for group in options.groups or GROUPS:
        results[group] = list(GROUPS[group](options.awkward))
        report(group, results[group], peak)
    if options.chart:
        save_chart(results, options.chart)


if __name__ == "__main__":
    main()
