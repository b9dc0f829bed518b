"""`attach` under TRL's trainers, which apply LoRA themselves and have their own losses."""

import pytest
import tokenizers
import torch
import transformers

from attached import SETTINGS, assert_follows_stock, assert_resumes, lora
from frameworks import LIMIT, STEPS, launched

RATE = 2e-3  # At 0.01, rounding alone takes two of torch's own AdamWs apart under DPO.
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def rows(*keys):
    seeded = torch.Generator().manual_seed(0)
    drawn = torch.randint(2, len(WORDS), (24, len(keys), 4), generator=seeded).tolist()
    texts = (["".join(f"{WORDS[at]} " for at in ids) for ids in row] for row in drawn)
    return [dict(zip(keys, row, strict=True)) for row in texts]


def many_as(completions, **_):
    return [float(each.count("a") + len(each) % 3) for each in completions]


KINDS = {
    "SFT": (("prompt", "completion"), {}, {}),
    "DPO": (("prompt", "chosen", "rejected"), {}, {}),
    "GRPO": (
        ("prompt",),
        {"num_generations": 2, "max_completion_length": 4},
        {"reward_funcs": many_as},
    ),
    "Reward": (("prompt", "chosen", "rejected"), {}, {}),
}


def maker(kind, folder, adapted, dtype=torch.float32):
    import datasets
    import trl

    keys, settings, more = KINDS[kind]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        num_labels=1,
        **sizes,
    )
    head = "SequenceClassification" if kind == "Reward" else "CausalLM"
    torch.manual_seed(0)
    getattr(transformers, f"LlamaFor{head}")(config).to(dtype).save_pretrained(folder / "model")

    def make(name):
        args = getattr(trl, f"{kind}Config")(
            str(folder / name),
            max_steps=STEPS,
            save_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_grad_norm=LIMIT,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
            model_init_kwargs={"dtype": dtype},
            **SETTINGS | settings | {"learning_rate": RATE},
        )
        torch.manual_seed(0)
        return getattr(trl, f"{kind}Trainer")(
            str(folder / "model"),
            args=args,
            train_dataset=datasets.Dataset.from_list(rows(*keys)),
            processing_class=tokenizer(),
            peft_config=lora() if adapted else None,
            **more,
        )

    return make


def cases(quick):
    slow = [pytest.mark.slow]
    return pytest.mark.parametrize(
        ("kind", "adapted"),
        [
            pytest.param(kind, adapted, marks=slow * ((kind, adapted) != quick))
            for kind in KINDS
            for adapted in (False, True)
        ],
    )


@cases(quick=("SFT", True))
def test_the_defaults_follow_the_stock_trainer(tmp_path, kind, adapted):
    with launched(None):
        assert_follows_stock(maker(kind, tmp_path, adapted))


@cases(quick=None)
def test_muon_resumes_with_the_same_bits(tmp_path, kind, adapted):
    with launched(None):
        make = maker(kind, tmp_path, adapted, torch.bfloat16)
        assert_resumes(make, algorithm="muon", offload="all", master_bits=24)
