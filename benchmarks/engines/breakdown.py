"""Where the GPU's time goes in an engine's step."""

import re
from collections import Counter

# The first pattern that a kernel's name matches says what it is.
KINDS = {
    "tilehone experts": "^tilehone_(moe|route)",
    "tilehone linear": "^tilehone_",
    "attention": "flash(?!infer)|mqa_logits|sparse_mla|[Ii]ndexer|topKPerRow|(persistent|cooperative)_topk|_and_cache",
    "top-k": "topkGating|group(ed)?_topk|_topk_forward|moe_fused_gate|topk_softmax|_router_triton",
    "stock experts": "fused_moe_kernel|vllm::moe::|matmul_ogs|_reduce_grouped|routing|bitmatrix"
    "|moe_align|count_and_sort|moe_(fused_mul_)?sum|humming|[Mm]arlin",
    "activation": "act_and_mul",
    "stock FP8 linear": "deep_gemm::",
    "stock quantisers": "quant_8bit|scale_1x128|per_token_group_quant",
    "16-bit GEMMs": "nvjet|cublas|gemv|gemm(?!.*norm)",
    "norms and RoPE": "triton_|norm|rope|rotary|fused_q",
    "other": "",
}


def breakdown(kernels: list[tuple[str, float, float]]) -> Counter[str]:
    """Microseconds of each kind. An overlap is charged to the kernel that ends first, as the other may be waiting."""
    shares: Counter[str] = Counter()
    covered: list[tuple[float, float]] = []
    for name, start, length in sorted(kernels, key=lambda kernel: kernel[1] + kernel[2]):
        first, own = start, length
        while covered and covered[-1][1] > start:
            low, high = covered.pop()
            own, first = own - (high - max(low, start)), min(first, low)
        covered.append((first, start + length))
        shares[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += own
    return shares
