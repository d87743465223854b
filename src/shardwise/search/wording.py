"""Describes a layout in words."""

from shardwise.spec.layout import Layout

SHARD_WORDS = {"none": "", "optimizer": "ZeRO-1", "gradients": "ZeRO-2", "full": "ZeRO-3"}


def layout_words(layout: Layout, *, with_accumulation: bool = False) -> str:
    """Return words such as `dp 4 × tp 2, ZeRO-1, batch 2, recompute full`."""
    degrees = {"dp": layout.dp, "cp": layout.cp, "tp": layout.tp, "pp": layout.pp}
    recompute = f"{count} block{'s' * (count > 1)}" if isinstance(count := layout.recompute, int) else count
    is_hybrid = layout.dp_replicate > 1 and layout.shard_ranks > 1 and layout.shard != "none"
    words = (
        " × ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1),
        f"ep {layout.ep}" if layout.ep > 1 else "",
        SHARD_WORDS[layout.shard],
        f"HSDP in {layout.dp_replicate:,} groups of {layout.shard_ranks:,}" if is_hybrid else "",
        "one reduction a step" if layout.defer_reduce else "",
        "SP" if layout.sequence_parallel else "",
        f"{layout.virtual_stages} virtual stages" if layout.virtual_stages > 1 else "",
        "gpipe" if layout.pp > 1 and layout.schedule == "gpipe" else "",
        f"batch {layout.batch}",
        f"grad-accum {layout.grad_accum:,}" if with_accumulation and layout.grad_accum > 1 else "",
        f"global batch {layout.global_batch:,}" if with_accumulation and layout.global_batch > layout.batch else "",
        f"recompute {recompute}" if layout.recompute != "none" else "",
        f"{' and '.join(layout.offload)} in RAM" if layout.offload else "",
        f"{layout.loss} loss" if layout.loss != "plain" else "",
    )
    return ", ".join(filter(None, words))
