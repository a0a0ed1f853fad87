"""What a plug-in has taken of a model and what it has left, as every engine's log says it."""

from collections import Counter
from collections.abc import Callable

from ._moe import PackedExperts
from ._serving import Kind, half_tokens, switch


def describe_linear_left(n: int, k: int) -> str:
    return f"a linear layer (N={n}, K={k})"


def describe_linear_taken(n: int, k: int, weights: str = "fp8", groups: int = 1) -> str:
    """`groups` is the count of matrices in a batched layer."""
    sizes = f"G={groups}, " * (groups > 1) + f"N={n}, K={k}"
    if weights == "bf16":
        return f"the 16-bit linear layers with {sizes}, for up to {half_tokens()} tokens"
    return f"the {weights.upper()} linear layers with {sizes}"


def describe_experts_left(hidden: int, inter: int) -> str:
    return f"a layer of experts (model_dim={hidden}, inter_dim={inter})"


def describe_experts_taken(packed: PackedExperts, activations: str) -> str:
    return (
        f"the {packed.weights.upper()} experts with model_dim={packed.model_dim}, inter_dim={packed.inter_dim}, "
        f"expert={packed.experts}, on {activations} activations"
    )


class Takings:
    """Logs each shape once, as its layers are counted, and then the totals."""

    def __init__(self, engine: str, info: Callable[[str], None], warning: Callable[[str], None]) -> None:
        self.unquantised = 0
        self._engine, self._info, self._warning = engine, info, warning
        self._taken: Counter[Kind] = Counter()
        self._reasons: Counter[str] = Counter()
        self._unquantised_reasons: Counter[str] = Counter()
        self._said: set[str] = set()

    def take(self, kind: Kind, description: str) -> None:
        self._taken[kind] += 1
        self._say_once(self._info, f"tilehone runs {description}")

    def leave(self, description: str, reason: str, is_quantised: bool = True) -> None:
        """Leaving an unquantised layer costs little, and is no cause for a warning."""
        (self._reasons if is_quantised else self._unquantised_reasons)[reason] += 1
        self.unquantised += not is_quantised
        line = f"tilehone leaves {description} to {self._engine}: {reason}"
        self._say_once(self._warning if is_quantised else self._info, line)

    def conclude(self, model: str, our_bytes: float, all_bytes: float, is_draft: bool) -> None:
        """Logs the totals. In strict mode it is an error to have taken nothing, unless of a draft model."""
        taken, reasons = self._taken, self._reasons
        (self._info if taken else self._warning)(
            f"tilehone takes {taken.total()} layers of {model} ({taken['linear']} linear, {taken['moe']} of experts), "
            f"and leaves {reasons.total()} quantised and {self.unquantised} unquantised layers to {self._engine}. "
            f"That is {our_bytes / max(all_bytes, 1):.0%} of the {all_bytes / 1e9:.2f} GB of weights that one token "
            "reads on this rank"
        )
        if not taken and not is_draft and switch("TILEHONE_STRICT"):
            commonest = (reasons or self._unquantised_reasons).most_common(1)
            why = commonest[0][0] if commonest else "the checkpoint is not quantised"
            raise RuntimeError(f"TILEHONE_STRICT is set, but tilehone takes no layer of {model}: {why}")

    def _say_once(self, log: Callable[[str], None], line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            log(line)
