"""A real MoE on the CPU: the documented bring-up, and what quantisation costs it."""

import re
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tilehone
import tilehone.transformers

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS, MODULES_PER_LAYER = 24, 5


def test_after_a_bring_up_generation_makes_no_untuned_call(tmp_path, python, settings):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = tilehone.transformers.load(NAME, device="cpu")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    flags = (NAME, "--engine", "transformers", "--max-tokens", 128)
    for command in [
        ("shapes", *flags, "-o", "work/"),
        ("tune", "-i", "work/", "-o", "tables/", "--device", "cpu"),
        ("coverage", *flags, "--tables", "tables/", "--device", "cpu"),
    ]:
        ran = python("-m", "tilehone", *command, cwd=tmp_path)
        assert ran.returncode == 0, ran.stdout + ran.stderr

    settings(TILEHONE_TABLES=tmp_path / "tables", TILEHONE_STRICT=1)
    reply = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt.input_ids.shape[1] :]
    stats = tilehone.stats()
    print(repr(tokenizer.decode(reply)), stats)
    assert "Paris" in tokenizer.decode(reply)
    assert stats["exact"] + stats["padded"] == sum(stats.values()) == len(reply) * LAYERS * MODULES_PER_LAYER


@pytest.mark.parametrize(
    ("run", "baseline", "limit"),
    [("fp8", "stock", 0.02), ("mxfp4", "mxfp4-dequantised", 0.02), ("int4", "int4-dequantised", 0.005)],
)
def test_perplexity_on_100_solutions_is_close_to_pytorchs(run, baseline, limit, shared, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "accuracy")
    import perplexity

    perplexity.main([NAME, str(shared / "gsm8k"), "--device", "cpu", "--runs", baseline, run])
    wanted, found = map(float, re.findall(r"perplexity ([\d.]+) on \d+ tokens of 100", capsys.readouterr().out))
    assert found == pytest.approx(wanted, rel=limit)
