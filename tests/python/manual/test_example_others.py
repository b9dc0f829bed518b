"""The examples beside train.py."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from frameworks import tiny_gpt2
from support import run_example

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow_on_gpu
def test_spirals_are_learnt_and_resumed_without_torch(device, tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv.pop(1), {}, '__main__'); print(*sys.modules)"
    flags = ["--cupy"] if device == "cuda" else []
    printed = run_example("-c", code, EXAMPLES / "spirals.py", *flags)
    assert float(re.findall(r"accuracy (\S+)", printed)[-1]) > 0.98
    assert "torch" not in printed.split()
    flags += ["--checkpoint", tmp_path]
    halves = [run_example(EXAMPLES / "spirals.py", *flags, f"--stop-after={n}") for n in (90, 200)]
    assert printed.startswith("".join(halves))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "more"),
    [
        ("text", "Three blind mice, see how they run. " * 60, []),
        (
            "text.jsonl",
            '{"text": "Three blind mice, see how they run."}\n\n' * 60,
            ["--offload", "--compact", "--algorithm=adamw"],
        ),
    ],
    ids=["text", "lines"],
)
def test_fine_tuning_learns_and_resumes_to_the_same_bits(device, tmp_path, name, content, more):
    tiny_gpt2(vocabulary=384).save_pretrained(tmp_path / "model")
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / name).write_text(content, encoding="utf-8-sig", newline="\r\n")
    env = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    flags = ["--model", tmp_path / "model", "--text", tmp_path / name, "--output", tmp_path]
    flags += ["--steps=20", "--save-every=10", "--context=16", "--lr=0.01", *more]

    def tuned():
        printed = run_example(EXAMPLES / "finetune.py", *flags, env=env)
        before, after = map(float, re.search(r"(\S+) pretrained, (\S+) tuned", printed).groups())
        assert after < 0.7 * before
        assert re.search(r"peak memory: \S+ GiB on the GPU, \S+ GiB on the host", printed)
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path
        ).state_dict(), printed.count("'loss'")

    whole, logged = tuned()
    shutil.rmtree(tmp_path / "checkpoint-20")
    resumed, logged_again = tuned()
    assert (logged, logged_again) == (2, 1)
    for key, weight in whole.items():
        assert weight.dtype == torch.bfloat16
        assert torch.equal(resumed[key], weight)
