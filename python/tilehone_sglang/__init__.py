"""SGLang's entry point into tilehone.

SGLang only logs a plug-in that fails, and then serves on its own kernels. This module lies outside the package, so that
it can stop the server even if the package cannot be imported.
"""

import os
import sys


def register() -> None:
    if os.environ.get("TILEHONE_SGLANG", "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from tilehone import sglang
    except Exception as error:
        sys.exit(f"error: TILEHONE_SGLANG is set, but tilehone cannot be imported ({type(error).__name__}: {error})")
    try:
        sglang.register()
    except Exception as error:
        sys.exit(f"error: {error}")
