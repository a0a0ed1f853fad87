"""The GSM8K and perplexity examples, on a tiny model and made-up questions."""

import importlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.27")

import tokenizers  # noqa: E402

ITEMS = [{"question": f"What is {n} + {n * 7}?", "answer": f"It is {n * 8}.\n#### {n * 8}"} for n in (1, 20, 300)]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "accuracy")
    return importlib.import_module


def tiny_model():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_local_experts": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=257, eos_token_id=256, initializer_range=0.1, **sizes, **heads)
    return transformers.MixtralForCausalLM(config).eval()


@pytest.fixture
def folder(tmp_path):
    """A model with a token for each byte, beside its data."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    for name in ("test.jsonl", "train.jsonl"):
        (tmp_path / name).write_text("\ufeff" + "".join(json.dumps(item) + "\r\n\r\n" for item in ITEMS), "utf-8")
    return tmp_path


@pytest.mark.parametrize(
    ("answer", "strict", "flexible"),
    [
        ("3 * 600 = 1,800\n#### 1,800", 1800, 1800),
        ("#### -4.\nIt took 2 steps", -4, 2),
        ("She pays $18.00.", None, 18),
        ("No idea.", None, None),
    ],
)
def test_strict_match_needs_the_marker_and_flexible_match_takes_the_last_number(example, answer, strict, flexible):
    assert (example("gsm8k").strict(answer), example("gsm8k").flexible(answer)) == (strict, flexible)


def test_intervals_are_wilsons(example):
    assert example("gsm8k").wilson(50, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert example("gsm8k").wilson(0, 10) == pytest.approx((0, 0.2775), abs=1e-4)


def test_sharing_the_prefix_changes_no_token(example):
    model, prompts = tiny_model(), [[3, 4, 5, 6, 7], [3, 4, 5, 9, 9, 9, 8], [3, 4, 5, 1], [3, 4, 5, 200, 100]]
    found = dict(example("shared_prefix").generate(model, prompts, 12, lambda new: new[-1] % 5 == 0))
    assert len({len(new) for new in found.values()}) > 1
    for index, prompt in enumerate(prompts):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=len(found[index]), do_sample=False)
        assert prompt + found[index] == wanted[0].tolist()


def test_gsm8k_counts_calls_only_on_tilehone_and_resumes_from_its_answers(example, folder, capsys):
    arguments = [folder, folder, "--device", "cpu", "--max-new-tokens", "2", "--answers", folder / "answers.jsonl"]
    example("gsm8k").main(list(map(str, arguments)))
    first = capsys.readouterr().out
    assert "stock: strict match 0/3 (95% interval 0.0% to 56.1%)" in first
    assert "stock: lookups: none" in first
    assert sum(map(int, re.findall(r"\d+", first.rpartition("fp8: lookups:")[2]))) == 2 * 2 * 5
    example("gsm8k").main(list(map(str, arguments)))
    assert "fp8: 3 answers read from" in capsys.readouterr().out


@pytest.fixture
def server():
    """A server on loopback that keeps its requests, and gives the status and body that its `reply` returns."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            httpd.requests.append((self.path, self.headers["Authorization"], request))
            status, body = httpd.reply(request)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.url = [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
def test_gsm8k_scores_a_server_whose_answers_come_in_any_order(example, folder, server, capsys, path):
    def reply(request):
        sums = [sum(map(int, re.findall(r"\d+", prompt)[-2:])) for prompt in request["prompt"]]
        return 200, {"choices": [{"index": i, "text": f"#### {min(n, 999)}"} for i, n in enumerate(sums)][::-1]}

    server.reply = reply
    example("gsm8k").main(["served", str(folder), "--url", server.url + path, "--batch", "2", "--api-key", "key"])
    assert "server: strict match 2/3" in capsys.readouterr().out
    sent = [(path, key, body["model"], body["temperature"], len(body["prompt"])) for path, key, body in server.requests]
    assert sent == [("/v1/completions", "Bearer key", "served", 0, count) for count in (2, 1)]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (404, {"message": "no model is called served"}, "404.*no model is called served"),
        (200, {"choices": [{"index": 0, "text": "1"}]}, "gave 1 answers to 3 prompts"),
        (200, "a page", "something other than completions.*a page"),
    ],
)
def test_a_servers_failure_is_not_scored(example, folder, server, status, body, message):
    server.reply = lambda _: (status, body)
    with pytest.raises(SystemExit, match=message):
        example("gsm8k").main(["served", str(folder), "--url", server.url])


def test_perplexity_scores_each_solution_token_once(example, folder):
    model, tokenizer = tiny_model(), transformers.AutoTokenizer.from_pretrained(folder)
    losses = []
    for item in ITEMS:
        ids = tokenizer(f"Question: {item['question']}\nAnswer: {item['answer']}", return_tensors="pt").input_ids
        logits = model(ids).logits[0, :-1]
        losses += torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")[-len(item["answer"]) - 1 :]
    wanted = (torch.stack(losses).mean().exp().item(), len(losses))
    assert example("perplexity").perplexity(model, tokenizer, ITEMS, batch=2) == pytest.approx(wanted, rel=1e-4)


def test_bad_data_is_refused_with_its_line(example, folder):
    (folder / "test.jsonl").write_text(json.dumps(ITEMS[0]) + '\n{"question": "?"}\n')
    with pytest.raises(SystemExit, match=r"test\.jsonl:2: expected an object with the text fields question, answer"):
        example("gsm8k").main([str(folder), str(folder)])
