"""Completions from a running vLLM or SGLang server, through its OpenAI API."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Iterator
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

TIMEOUT_S = 3600


def generate(prompts: list[str], stop: str, flags: Namespace) -> Iterator[tuple[int, str]]:
    """Each prompt's position and its greedy answer. A batch is one request, whose prompts the server runs together."""
    url = flags.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    for start in range(0, len(prompts), flags.batch):
        batch = prompts[start : start + flags.batch]
        request = {"model": flags.model, "prompt": batch, "max_tokens": flags.max_new_tokens}
        answers = _complete(url, request | {"temperature": 0, "stop": [stop]}, flags.api_key)
        if sorted(answers) != list(range(len(batch))):
            raise SystemExit(f"error: {url} gave {len(answers)} answers to {len(batch)} prompts")
        yield from ((start + index, answer) for index, answer in answers.items())


def _complete(url: str, body: dict[str, object], api_key: str | None) -> dict[int, str]:
    try:
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with urlopen(request, timeout=TIMEOUT_S) as response:
            reply = response.read()
    except HTTPError as error:
        raise SystemExit(f"error: {url}: {error}: {error.read(500).decode(errors='replace')}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise SystemExit(f"error: cannot reach {url}: {error}") from None
    try:
        return {choice["index"]: choice["text"] for choice in json.loads(reply)["choices"]}
    except (ValueError, LookupError, TypeError):
        raise SystemExit(f"error: {url} answered with something other than completions: {reply[:200]!r}") from None
