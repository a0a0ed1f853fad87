"""engine.py MODEL: runs one request through a real SGLang engine on the CPU, and leaves our calls in MODEL/calls.

SGLang's workers import this file again, so its top level also prepares them.
"""

import sys
from pathlib import Path


def count_calls(path):
    from sglang.srt.model_executor.model_runner import ModelRunner

    def forward(*arguments, stock=ModelRunner.forward, **options):
        out = stock(*arguments, **options)
        path.write_text(str(sum(sys.modules["tilehone"].stats().values())))
        return out

    ModelRunner.forward = forward


if __name__ == "__mp_main__":
    import no_gpu

    no_gpu.prepare()
    count_calls(Path(sys.argv[1], "calls"))

if __name__ == "__main__":
    import sglang

    arguments = {"device": "cpu", "attention_backend": "torch_native", "disable_overlap_schedule": True}
    arguments |= {"host": "127.0.0.1", "skip_tokenizer_init": True, "max_total_tokens": 512, "log_level": "info"}
    engine = sglang.Engine(model_path=sys.argv[1], **arguments)
    sampling = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    print("tokens:", len(engine.generate(input_ids=[5, 17, 99, 3, 64], sampling_params=sampling)["output_ids"]))
    engine.shutdown()
