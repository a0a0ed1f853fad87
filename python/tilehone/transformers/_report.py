"""What a conversion did."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """The modules that run on tilehone, each with how, and those that do not, each with why."""

    taken: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"tilehone took {len(self.taken)} modules and left {len(self.left)}"]
        for verb, modules in (("took", self.taken), ("left", self.left)):
            kinds = Counter((re.sub(r"\.\d+(?=\.|$)", ".*", name), text) for name, text in modules.items())
            lines += [f"  {verb} {count:3} {name}: {text}" for (name, text), count in kinds.items()]
        return "\n".join(lines)
