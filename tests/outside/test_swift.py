"""The manual's plug-in under ms-swift's own command, in one process on the CPU."""

import json
import re
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from recipes import block, section

STEPS, STOP = 6, 3
WORDS = ["<end>", "<unknown>", "three", "blind", "mice", "see", "how", "they", "run"]


@pytest.fixture
def sft(tmp_path):
    """Runs the command, and returns its last checkpoint."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    numbered = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbered, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "model")
    with (tmp_path / "data.jsonl").open("w") as file:
        for cut in [3, 4, 5, 6] * 6:
            turns = {"user": WORDS[2:cut], "assistant": WORDS[cut:]}
            messages = [{"role": role, "content": " ".join(said)} for role, said in turns.items()]
            print(json.dumps({"messages": messages}), file=file)
    (tmp_path / "plugin.py").write_text(block("ms-swift"))

    def run(name, *flags, attached=True):
        command = f"""{sys.executable} -m swift.cli.sft --model model --model_type llama
            --template default --check_model false --use_cpu true --dataset data.jsonl
            --learning_rate 0.01 --gradient_accumulation_steps 2 --max_steps {STEPS}
            --save_steps {STOP} --logging_steps 1 --dataloader_num_workers 0 --report_to none
            --output_dir {name} --add_version false --bf16 false --fp16 false""".split()
        if attached:
            command += re.findall(r"`(--external_plugins .*?)`", section("ms-swift"))[0].split()
        subprocess.run([*command, *map(str, flags)], cwd=tmp_path, check=True)
        return tmp_path / name / f"checkpoint-{STEPS}"

    return run


def logged(checkpoint, key):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [each[key] for each in history if "loss" in each]


def test_it_follows_the_stock_run(sft):
    flags = "--tuner_type", "full", "--torch_dtype", "float32"
    ours, stock = sft("ours", *flags), sft("stock", *flags, attached=False)
    entry = next(iter(torch.load(ours / "optimizer.pt")["state"].values()))
    assert entry["exp_avg"].dtype == torch.bfloat16
    assert logged(ours, "loss")[-1] < logged(ours, "loss")[0] - 0.5
    for key in "loss", "grad_norm":  # Our moments have eight bits.
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=2**-7)


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_it_resumes_to_the_same_bits(sft, tuner):
    flags = "--tuner_type", tuner, "--torch_dtype", "bfloat16"
    whole = sft("whole", *flags)
    stopped = whole.with_name(f"checkpoint-{STOP}")
    resumed = sft("resumed", *flags, "--resume_from_checkpoint", stopped)
    halfway, *ends = (load_file(*it.glob("*.safetensors")) for it in (stopped, whole, resumed))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert not all(torch.equal(each, ends[0][key]) for key, each in halfway.items())
