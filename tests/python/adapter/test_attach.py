"""`attach` under Trainer and Seq2SeqTrainer."""

import logging
import math
import pickle
import subprocess
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers

import shardstep.torch as sst
from attached import arguments, assert_follows_stock, assert_resumes, lora, trained
from frameworks import SAMPLES, TOKENS, fsdp_anywhere, launched, tiny_gpt2, tiny_llama

BF16 = torch.bfloat16
SMALLEST = {"moments": "packed", "master_bits": 24}


def tiny_t5(dtype):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=50, **sizes, dropout_rate=0.0, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).to(dtype)


def maker(folder, device, model=tiny_llama, dtype=torch.float32, adapted=False, **options):
    def make(name="run", kind=transformers.Trainer, **more):
        made = peft.get_peft_model(model(dtype), lora()) if adapted else model(dtype)
        args = arguments(folder / name, device, **options)
        if model is tiny_t5:
            kind, args.generation_config = transformers.Seq2SeqTrainer, None
            args.predict_with_generate = False
        return kind(made, args, train_dataset=SAMPLES, eval_dataset=SAMPLES[:8], **more)

    return make


@pytest.fixture
def runs(device, tmp_path):
    with launched(None):
        yield lambda **options: maker(tmp_path, device, **options)


@pytest.fixture
def told():
    """The lines that `attach` has logged."""
    with mock.patch.object(logging.getLogger("transformers.trainer"), "warning") as warning:
        calls = warning.call_args_list
        yield lambda: [it.args[0] % it.args[1:] for it in calls if "shardstep" in it.args[0]]


def with_logits(trainer):
    """Whether each loss of the model's has come from real logits."""
    seen, own = [], trainer.model.loss_function

    def loss(logits, **more):
        seen.append(torch.is_tensor(logits))
        return own(logits, **more)

    trainer.model.loss_function = loss
    return seen


@pytest.mark.parametrize(
    ("model", "adapted"), [(tiny_llama, False), (tiny_gpt2, True), (tiny_t5, False)]
)
def test_the_defaults_follow_the_stock_trainer(runs, told, model, adapted):
    assert_follows_stock(runs(model=model, adapted=adapted))
    (line,) = told()
    assert line.startswith("shardstep: AdamW, offload=None: ")
    assert line.endswith(" on the host; the head is fused")


def test_a_limit_of_zero_clips_nothing_and_logs_the_norm(runs):
    def make(name):
        trainer = runs()(name)
        trainer.args.max_grad_norm = 0
        return trainer

    assert_follows_stock(make)


@pytest.mark.parametrize(
    ("algorithm", "setting"),
    [
        ("adamw", {"dtype": BF16}),
        ("muon", {"dtype": torch.float16, "adapted": True}),
        ("muon", {"bf16": True}),
        ("adamw", {"fp16": True}),
    ],
    ids=["bfloat16", "float16", "autocast", "scaler"],
)
def test_a_run_resumes_with_the_same_bits_whether_or_not_it_offloads(runs, algorithm, setting):
    make, options = runs(**setting), {"algorithm": algorithm, **SMALLEST}
    offloaded = assert_resumes(make, offload="all", **options)
    assert torch.equal(trained(make(), options, resume=True)[0], offloaded)


def test_a_stock_run_goes_on_under_attach(runs):
    stock, _ = trained(runs()(), None)
    torch.testing.assert_close(trained(runs()(), {}, resume=True)[0], stock, rtol=1e-3, atol=2e-5)


def test_muon_takes_the_arguments_and_options_win(runs):
    def groups(**options):
        trainer = sst.attach(runs(model=tiny_t5)(), "muon", **options)
        opt = trainer.create_optimizer()
        decays = {n: it["weight_decay"] for it in opt.param_groups for n in it["param_names"]}
        decayed = trainer.get_decay_parameter_names(trainer.model)
        assert decays == {name: 0.3 * (name in decayed) for name in decays}
        return opt.max_grad_norm, opt.param_groups[0], opt.param_groups[-1]

    limit, muon, adamw = groups()
    assert (limit, muon["lr"], muon["adjust_lr_fn"]) == (0.5, 0.01, "match_rms_adamw")
    assert (adamw["lr"], adamw["betas"], adamw["eps"]) == (0.01, (0.8, 0.9), 1e-3)
    limit, muon, adamw = groups(lr=0.05, adjust_lr_fn=None, max_grad_norm=2, adamw={"eps": 0.1})
    assert (limit, muon["lr"], adamw["lr"], adamw["eps"]) == (2, 0.05, 0.01, 0.1)


def test_the_log_counts_skipped_steps(runs):
    trainer, calls = runs()(), iter(range(100))
    spoiled = next(trainer.model.parameters())
    spoiled.register_hook(lambda gradient: gradient * math.inf if next(calls) == 4 else gradient)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        weights, _ = trained(trainer, {})
    counts = [it.get("skipped_steps") for it in trainer.state.log_history if "loss" in it]
    assert counts == [None, None, 1, 1, 1, 1]
    assert weights.isfinite().all()


@pytest.mark.parametrize("fused_before", [False, True])
def test_logits_are_left_out_only_where_nobody_wants_them(runs, fused_before):
    trainer, stock = runs()(), runs()("stock")
    if fused_before:
        sst.fuse_head(trainer.model)
    sst.attach(trainer).evaluate()
    seen = with_logits(trainer)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], 1e-5)
    trainer.train()
    assert set(seen) == {False}
    assert trainer.predict(SAMPLES[:4]).predictions.shape == (4, 9, 50)
    ids = TOKENS.to(trainer.model.device)
    assert (trainer.model.train()(ids, labels=ids).logits is None) == fused_before


def test_a_trained_model_pickles_without_us(runs):
    trained(trainer := runs()(), {})
    assert b"shardstep." not in pickle.dumps(trainer.model)


class TightensTheLimit(transformers.TrainerCallback):
    def on_step_end(self, args, *_, **__):
        args.max_grad_norm /= 10


class ScalesGradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        next(model.parameters()).grad.mul_(0.01)


@pytest.mark.parametrize("callback", [TightensTheLimit, ScalesGradients])
def test_callbacks_have_the_effect_that_they_have_on_the_stock_trainer(runs, callback):
    assert_follows_stock(lambda name: runs()(name, callbacks=[callback]))


def test_a_step_with_no_labelled_token_is_taken(runs):
    def make(name):
        trainer = runs()(name)
        trainer.train_dataset = [
            {**each, "labels": each["labels"] if at < 3 else torch.full_like(each["labels"], -100)}
            for at, each in enumerate(SAMPLES[:24])
        ]
        return trainer

    assert_follows_stock(make)


def test_an_optim_that_is_set_later_is_refused(runs):
    sst.attach(trainer := runs()()).args.optim = "sgd"
    with pytest.raises(ValueError, match=r"args\.optim is 'sgd'"):
        trainer.train()


def hooked(dtype):
    model = tiny_llama(dtype)
    model.register_forward_hook(lambda *call: [call[2].logits.argmax(), None][1])
    return model


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.square().mean()


def squared_logits(dtype):
    model = tiny_llama(dtype)
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def refusing_late(dtype):
    """Its loss needs the logits only in training, where it is not tried."""
    model = tiny_llama(dtype)
    own = model.loss_function
    model.loss_function = lambda logits, **more: own(
        logits.abs() if model.training else logits, **more
    )
    return model


@pytest.mark.parametrize(
    ("setting", "more", "reason"),
    [
        ({}, {"kind": OwnLoss}, "the trainer computes its own loss"),
        ({"label_smoothing_factor": 0.1}, {}, "the trainer computes its own loss"),
        ({"model": hooked}, {}, "a hook of yours may expect the logits"),
        ({"model": squared_logits}, {}, "the model applies `square` to its logits"),
        ({"model": refusing_late}, {}, "the model applies `abs` to its logits"),
    ],
)
def test_training_goes_on_where_the_head_cannot_be_fused(runs, told, setting, more, reason):
    assert_follows_stock(lambda name: runs(**setting)(name, **more))
    assert told()[0].endswith(f"the head is not fused: {reason}")


def test_model_init_gives_each_run_its_optimizer_and_head(device, tmp_path):
    with launched(None):
        args = arguments(tmp_path, device)
        trainer = transformers.Trainer(None, args, None, SAMPLES, model_init=lambda: tiny_llama())
        first, _ = trained(trainer, {})
        assert torch.equal(trained_again(trainer), first)


def trained_again(trainer):
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()


@pytest.mark.parametrize(
    ("setting", "options", "message"),
    [
        ({}, {"algorithm": "lion"}, "algorithm is 'lion', expected 'adamw' or 'muon'"),
        ({}, {"zero": True}, "under zero=True; use fsdp=True"),
        ({}, {"loss_scale": "dynamic"}, "use fp16=True"),
        ({}, {"offload": "cpu"}, "offload is 'cpu'"),
        ({}, {"moments": "int4"}, "moments"),
        ({}, {"learning_rate": 1}, "learning_rate"),
        ({"optim": "adafactor"}, {}, "args.optim is 'adafactor', which would be ignored"),
    ],
)
def test_what_cannot_work_is_refused_at_once(tmp_path, setting, options, message):
    with launched(None):
        trainer = maker(tmp_path, "cpu", **setting)()
        before = dict(vars(trainer))
        with pytest.raises((ValueError, TypeError), match=message):
            sst.attach(trainer, **options)
        assert vars(trainer) == before


def test_a_trainer_that_cannot_take_our_optimizer_is_refused(tmp_path, monkeypatch):
    class OwnOptimizer(transformers.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    make = maker(tmp_path, "cpu")
    with launched(None):
        with pytest.raises(TypeError, match="got a LlamaForCausalLM, expected a Trainer"):
            sst.attach(tiny_llama())
        with pytest.raises(ValueError, match="already has an optimizer"):
            sst.attach(make(optimizer_cls_and_kwargs=(sst.AdamW, {})))
        with pytest.raises(ValueError, match="attached already"):
            sst.attach(sst.attach(make()))
        with pytest.raises(ValueError, match="an optimizer of its own, a SGD"):
            sst.attach(make(kind=OwnOptimizer)).train()
        (trainer := make()).is_deepspeed_enabled = True
        with pytest.raises(ValueError, match="DeepSpeed makes its own optimizer"):
            sst.attach(trainer)
        monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
        with pytest.raises(ValueError, match="this version of Trainer has no _get_grad_norm"):
            sst.attach(make())


def on_two_ranks(comm, device, folder, fsdp):
    def make(name, **options):
        torch.distributed.barrier()
        return maker(folder, device, fsdp=fsdp or None, **options)(name)

    with launched(comm), fsdp_anywhere(device):
        with pytest.raises(ValueError, match="use offload='state'"):
            sst.attach(make("refused"), offload="all")
        assert_follows_stock(make)
        options = {"algorithm": "muon", "offload": "state"}
        assert_resumes(lambda name: make(name, bf16=True), **options)
        assert_resumes(lambda name: make(f"adapted {name}", adapted=True))


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_follow_the_stock_trainer_and_resume(on_ranks, device, tmp_path, fsdp):
    on_ranks(2, on_two_ranks, device, tmp_path, fsdp)


@pytest.mark.slow
def test_importing_the_adapter_does_not_import_transformers():
    code = "import sys, shardstep.torch; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_for_model_decays_only_parameters_of_the_model():
    with pytest.raises(ValueError, match="decayed holds something that is no parameter"):
        sst.AdamW.for_model(tiny_llama(), decayed=["lm_head.weight"])
