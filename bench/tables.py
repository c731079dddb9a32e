"""Writes the tables of the manual from results.json and simulations.json. With `--check` it only compares.

A table lies between `<!-- NAME -->` and `<!-- end -->`, where NAME is that of a function here.
"""

import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md", ROOT / "docs/parallelism.md"]
RESULTS = json.loads((ROOT / "bench/results.json").read_text())
EXPERT_SHAPES = ["dsv3_gate_up", "dsv3_down", "16b_gate_up", "16b_down"]
Row = dict[str, Any]
UNMEASURED = "This has not been measured for this build."


def rows(part: str) -> dict[str, Row]:
    found: dict[str, Row] = RESULTS["parts"].get(part, {}).get("rows", {})
    return found


def table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    text = [f"| {' | '.join(line)} |" for line in [heads, *lines]]
    return "\n".join([text[0], "|" + "---|" * len(heads), *text[1:]])


def work(name: str, row: Row) -> str:
    model, _, layers = name.partition(", ")
    return ", ".join(filter(None, [f"`{model}`", layers, " x ".join(map(str, row["shape"]))]))


def best_peer(row: Row) -> Row:
    return max((peer for peer in row["peers"] if "error" not in peer), key=lambda peer: peer["tokens_per_s"])


def ratio(row: Row) -> str:
    return f"{row['fp8']['tokens_per_s'] / best_peer(row)['tokens_per_s']:.2f}"


def machines() -> str:
    parts: dict[str, list[str]] = {}
    for name, part in RESULTS["parts"].items():
        device, *software = part["machine"].items()
        parts.setdefault(f"{device[1]} | {', '.join(' '.join(pair) for pair in software)}", []).append(f"`{name}`")
    return table(["Parts", "Device", "Software"], ([", ".join(names), machine] for machine, names in parts.items()))


def headline() -> str:
    names = ["llama3-8b", "qwen3-4b", "qwen3-30b-a3b, 6 layers", "deepseek-v3-slice"]
    lines = []
    for name, row in ((name, rows("training")[name]) for name in names):
        speeds = (f"{side['tokens_per_s']:,.0f}" for side in (row["fp8"], best_peer(row)))
        lines.append([work(name, row), *speeds, ratio(row)])
    return table(
        [f"Tokens/s on an {RESULTS['parts']['training']['machine']['device']}", "fp8", "PyTorch's best", "Ratio"], lines
    )


def training() -> str:
    lines = []
    for name, row in rows("training").items():
        ours, best = row["fp8"], best_peer(row)
        by_head = (peer for peer in row["peers"] if peer["recipe"] == best["recipe"])
        peers = (f"{peer['tokens_per_s']:,}" if "error" not in peer else "Does not fit" for peer in by_head)
        recomputed = f", {best['recomputed_layers']} layers recomputed" if best["recomputed_layers"] else ""
        figures = [f"{ours['tokens_per_s']:,.0f}", f"{ours['peak_share']:.0%}", *peers, f"**{ratio(row)}**"]
        peaks = f"{ours['peak_gib']:.1f}; {best['peak_gib']:.1f}"
        lines.append([work(name, row), *figures, f"`{best['recipe']}`{recomputed}", peaks])
    heads = ["Work", "fp8", "MFU", "PyTorch", "With an FP8 head", "Ratio", "PyTorch's layers", "Peak GiB of each"]
    return table(heads, lines)


def offload() -> str:
    lines = []
    for name, row in rows("offload").items():
        model, _, details = name.partition(", ")
        ours, peers = row["fp8"], [f"{peer['tokens_per_s']:,}" for peer in row["peers"]]
        peaks = (f"{ours[key]:.1f} ({ours[f'predicted_{key}']:.1f})" for key in ("peak_gib", "host_peak_gib"))
        beside = [*peers, f"**{ratio(row)}**"] if peers else [""] * 3
        lines.append([f"`{model}`, {details}", f"{ours['tokens_per_s']:,.0f}", *beside, *peaks])
    heads = ["Work", "fp8", "PyTorch", "With an FP8 head", "Ratio", "Peak GiB (planned)", "On the host (planned)"]
    return table(heads, lines) if lines else UNMEASURED


def recipes() -> str:
    speeds = {f"`{name}`": f"{row['tokens_per_s']:,.0f}" for name, row in rows("recipes").items()}
    return table(["`llama3-8b`", *speeds], [["Tokens/s", *speeds.values()]])


def chats() -> str:
    if not (runs := rows("chats")):
        return UNMEASURED
    best = max(row["tokens_per_s"] for row in runs.values())
    lines = []
    for name, row in runs.items():
        shape = " x ".join(map(str, row["shape"])) + (", the default" if name == "default" else "")
        lines.append([shape, f"{row['tokens_per_s']:,.0f}", f"{row['tokens_per_s'] / best:.0%}"])
    return table(["`qwen3-4b` on chats", "Tokens/s", "Of the best"], lines)


def inference() -> str:
    lines = []
    for name, row in rows("inference").items():
        figures = {
            "load_seconds": "loading, s",
            "save_seconds": f"saving to {row['file_system']}, s",
            "eval_tokens_per_s": "`eval`, tokens/s",
            "generate_tokens_per_s": "`generate`, tokens/s",
        }
        for key, label in figures.items():
            ours, theirs, is_time = row["fp8"][key], row["peer"][key], key.endswith("seconds")
            cells = [f"{figure:,.{2 * is_time}f}" for figure in (ours, theirs)]
            if eager := row["peer"].get(f"eager_{key}"):
                cells[1] += f" ({eager:,.0f} without compiling)"
            lines.append([f"`{name}`: {label}", *cells, f"**{theirs / ours if is_time else ours / theirs:.2f}**"])
    return table(["Work", "fp8", "transformers", "Times as fast"], lines) if lines else UNMEASURED


def profile() -> str:
    kinds = {
        "The layers' GEMMs, with SwiGLU": ["gemm"],
        "The head's GEMMs and the loss": ["head_gemm", "cross_entropy"],
        "Attention": ["attention", "attention_backward"],
        "Norms and RoPE": ["rms_norm", "rms_norm_backward", "rope", "norm_rope", "rope_backward"],
        "SwiGLU's backward pass, quantizers": ["swiglu", "swiglu_backward", "quantize"],
        "Routing, dispatch and combine": [
            "route",
            "route_backward",
            "assign",
            "dispatch",
            "combine",
            "combine_backward",
        ],
        "AdamW and the gradients' norm": ["adamw", "sum_squares"],
    }
    models = ["llama3-8b", "qwen3-4b", "qwen3-0.6b", "qwen3-30b-a3b", "deepseek-v3-slice", "deepseek-16b-slice"]
    every = {name.partition(", ")[0]: row["shares"] for name, row in rows("training").items()}
    shares = {model: every[model] for model in models}
    lines = [
        [kind, *(f"{100 * sum(own.get(op, 0) for op in ops):.0f}" for own in shares.values())]
        for kind, ops in kinds.items()
    ]
    return table(["Share of a step, %", *(f"`{name}`" for name in shares)], lines)


def start() -> str:
    seconds = [f"{rows('start')[cache]['seconds']:.1f} s" for cache in ("empty", "full")]
    return table(["With an empty [kernel cache](cuda.md#the-cache)", "With a full one"], [seconds])


def cpu() -> str:
    lines = (
        [work(name, row), f"{row['fp8']:,.0f}", f"{row['peer']:,.0f}", f"{row['fp8'] / row['peer']:.2f}"]
        for name, row in rows("cpu").items()
    )
    return table(["Tokens/s", "fp8", "PyTorch", "Ratio"], lines)


def teraflops(case: str) -> str:
    row = rows("kernels").get(case, {})
    rate = row.get("tflop_per_s", row.get("tflops"))
    return f"{rate:,.0f}" if rate else ""


def grouped_gemms() -> str:
    cases = {
        "Forward: `tilewise`": "fp8/gemm/grouped/tilewise/forward",
        "Forward: DeepGEMM": "peer/grouped/deepgemm/forward",
        "Forward: `tilewise`, with [SwiGLU and its quantizers](cuda.md#swiglu-in-its-epilogue)": "fp8/gemm/grouped/tilewise/with_swiglu",
        "Forward: `rowwise`": "fp8/gemm/grouped/rowwise/forward",
        "Forward: PyTorch's `rowwise`, fast accumulation": "peer/grouped/rowwise_fast_accum/forward",
        "Input gradient: `tilewise`": "fp8/gemm/grouped/tilewise/input_gradient",
        "Input gradient: DeepGEMM": "peer/grouped/deepgemm/input_gradient",
        "Weight gradient: `tilewise`, added into BF16": "fp8/gemm/grouped/tilewise/weight_gradient",
        "Weight gradient: PyTorch's `rowwise`, fast accumulation, overwriting": "peer/grouped/rowwise_fast_accum/wgrad",
    }
    lines = ([label, *(teraflops(f"{case}/{shape}") for shape in EXPERT_SHAPES)] for label, case in cases.items())
    return table(["Grouped GEMM, TFLOP/s", *EXPERT_SHAPES], lines)


def attention() -> str:
    cases = {
        "Ours: 32 on 8 heads of 128": ["fp8/attention/8192x32x128", "fp8/attention_backward/8192x32x128"],
        "PyTorch's cuDNN": [f"peer/attention/CUDNN_ATTENTION/{way}" for way in ("forward", "backward")],
        "PyTorch's FlashAttention": [f"peer/attention/FLASH_ATTENTION/{way}" for way in ("forward", "backward")],
        "Ours: MLA, 32 heads of 192 and 128": [
            f"fp8/{op}/latent/8192x32x192" for op in ("attention", "attention_backward")
        ],
    }
    lines = ([label, *map(teraflops, both)] for label, both in cases.items())
    return table(["Causal attention on 8,192 tokens, TFLOP/s", "Forward", "Backward"], lines)


def producers() -> str:
    timed = ((name.removeprefix("fp8/"), row) for name, row in rows("kernels").items() if "gb_per_s" in row)
    quantizers = ((name, row) for name, row in timed if "/tilewise/" in name)
    lines = ([f"`{name}`", f"{row['seconds'] * 1e6:,.0f}", f"{row['gb_per_s']:,.0f}"] for name, row in quantizers)
    return table(["With both quantized copies", "us", "GB/s"], lines)


def layers() -> str:
    lines = []
    for name, row in rows("layers").items():
        if row["threaded"]:
            alone = rows("layers")[name.replace("threaded", "one_thread")]
            torchao = min(time for side, time in row.items() if side.startswith("torchao"))
            times = [row["fp8"], row["fp8_eager"], torchao, row["bf16"], row["ratio"], alone["ratio"]]
            lines.append([f"`{row['case']}`", *(f"{time:.2f}" for time in times)])
    return table(["ms", "fp8", "fp8, eager", "torchao's best", "BF16, eager", "Ratio", "On one thread"], lines)


def quality() -> str:
    lines = []
    for model, label in (("dense", "Dense, 113M"), ("moe", "Experts, 178M")):
        own = [row for row in rows("quality").values() if row["model"] == model]
        exact, ours = ([row["loss"] for row in own if row["recipe"] == recipe] for recipe in ("bf16", "tilewise"))
        gaps = [100 * (loss / baseline - 1) for loss, baseline in zip(ours, exact)]
        losses = (", ".join(f"{loss:.4f}" for loss in seeds) for seeds in (exact, ours))
        error = statistics.stdev(gaps) / len(gaps) ** 0.5
        lines.append([label, *losses, f"{statistics.mean(gaps):+.3f}% ± {error:.3f}"])
    return table(["Validation loss by seed", "`bf16`", "`tilewise`, the default", "Gap ± standard error"], lines)


def drift() -> str:
    lines = []
    for tokens, group in groupby(rows("drift").values(), lambda row: row["tokens"]):
        pairs = list(group)
        gaps = [pair["tilewise"] / pair["bf16"] - 1 for pair in pairs]
        losses = ", ".join(f"{pair['bf16']:.4f}" for pair in pairs)
        by_seed = ", ".join(f"{gap:+.3%}" for gap in gaps)
        lines.append([f"{tokens / 1e6:.0f}M", losses, by_seed, f"{statistics.mean(gaps):+.3%}"])
    return table(["Tokens", "`bf16` by seed", "Gap of `tilewise`", "Mean"], lines) if lines else UNMEASURED


def simulations() -> str:
    results, lines = json.loads((ROOT / "bench/simulations.json").read_text()), []
    for row in results["rows"].values():
        axes = re.findall(r"--(\w+)-ranks (\d+)", row["layout"])
        layout = ", ".join(f"{axis} {ranks}" for axis, ranks in axes if ranks != "1")
        waits = ", ".join(f"{what} {share:.1%}" for what, share in row["waiting_shares"].items() if share >= 0.005)
        step = f"{row['seq_len']} x {row['batch']}, {row['global_batch']:,} sequences"
        speeds = (f"{row[key]:,.0f}" for key in ("tokens_per_s_per_gpu", "projected_tokens_per_s_per_gpu"))
        lines.append([f"`{row['model']}`", f"{row['ranks']:,}", step, layout, *speeds, waits or "Nothing"])
    simulated = f"Simulated on an {results['machine']['device']}"
    return table(["Model", "GPUs", "Step", "Layout", simulated, "Projected", "Waits for"], lines)


def main() -> None:
    for page in PAGES:
        text = page.read_text()
        written = re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda block: f"<!-- {block[1]} -->\n{globals()[block[1]]()}\n<!-- end -->",
            text,
            flags=re.DOTALL,
        )
        if "--check" not in sys.argv:
            page.write_text(written)
        elif written != text:
            sys.exit(f"error: the tables of {page.name} are not those of the results; run bench/tables.py")


if __name__ == "__main__":
    main()
