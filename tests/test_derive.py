"""What is derived from a recipe: the size of the model, the settings and the schedule."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import load

import models
from pipeline.errors import UserError
from pipeline.recipe.derive import derive
from pipeline.recipe.sizing import Supply, vocab_size_for
from pipeline.system.hardware import Hardware
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.schedule import Schedule

LAPTOP = Hardware("CPU", gpus=0, cores=4, gpu_memory=0, has_bf16=False, can_compile=True)
H100 = Hardware("NVIDIA H100 80GB HBM3", gpus=1, cores=16, gpu_memory=80 << 30, has_bf16=True, can_compile=True)
T4 = Hardware("Tesla T4", gpus=1, cores=2, gpu_memory=15 << 30, has_bf16=False, can_compile=True)


def derived(tokens, hardware, *arguments):
    recipe = load(*arguments)
    vocab_size = recipe.tokenizer.vocab_size or vocab_size_for(recipe, 4 * tokens, hardware)
    recipe = derive(recipe, Supply([tokens], min(tokens // 20, 500_000), tokens), vocab_size, hardware)
    return recipe, models.outline(recipe.model.config(vocab_size)).parameter_count()


def test_a_small_corpus_is_regularised_and_its_repeats_capped():
    for hardware in (LAPTOP, H100):
        recipe, parameters = derived(300_000, hardware)
        assert 4 < recipe.train.steps * recipe.train.batch_tokens / 300_000 < 1.01 * recipe.train.max_epochs
        assert recipe.model.dropout > 0
        assert parameters < 3e6
    assert derived(10**10, LAPTOP)[0].model.dropout == 0


def test_a_brief_run_of_a_large_model_is_not_mostly_evaluation():
    large = "model.layers=30", "model.width=576", "train.tokens=24000"
    assert derived(10**7, LAPTOP, *large)[0].train.eval_tokens < 50_000
    assert derived(10**7, H100, *large)[0].train.eval_tokens == 1 << 20


def test_a_gpu_is_known_by_its_whole_name():
    known = {
        name: replace(H100, name=name).peak_flops for name in ("NVIDIA A40", "NVIDIA RTX A4000", "NVIDIA A100-SXM4")
    }
    assert list(known.values()) == [150e12, None, 312e12]


def test_the_model_grows_with_the_text_the_hardware_and_the_time():
    cases = [
        (10**6, LAPTOP),
        (10**11, LAPTOP),
        (10**11, LAPTOP, "train.minutes=3000"),
        (10**11, H100),
        (10**11, replace(H100, gpus=64)),
    ]
    sizes = [derived(*case)[1] for case in cases]
    assert sizes == sorted(set(sizes))


def test_a_small_new_qwen3_is_primed_and_no_other_model():
    assert derived(10**8, LAPTOP, "train.minutes=2")[0].train.prime
    assert not derived(10**11, H100)[0].train.prime
    for setting in ("model.family=llama", "model.tie_embeddings=true", "model.width=64", "model.kv_heads=1"):
        assert not derived(10**8, LAPTOP, "train.minutes=2", setting)[0].train.prime
        with pytest.raises(UserError, match=r"train\.prime needs"):
            derived(10**8, LAPTOP, "train.minutes=2", setting, "train.prime=true")


def test_shampoo_is_the_default_only_where_its_roots_are_cheap():
    cases = [
        (10**8, LAPTOP, "train.minutes=2"),
        (300_000, H100, "model.width=128"),
        (10**11, LAPTOP, "model.width=256"),
    ]
    assert [derived(*case)[0].train.optimizer for case in cases] == ["shampoo", "muon", "muon"]


def test_the_loss_has_a_shortlist_only_where_time_is_the_limit_and_the_step_is_small():
    def size(tokens, machine, *more):
        return derived(tokens, machine, "tokenizer.vocab_size=4096", *more)[0].train.shortlist

    assert 1024 < size(10**8, LAPTOP, "train.minutes=2") < 2048
    assert size(300_000, LAPTOP) == size(10**11, H100) == size(10**8, LAPTOP, "train.batch_tokens=16384") == 0
    with pytest.raises(UserError, match="less than the vocabulary"):
        size(10**8, LAPTOP, "train.shortlist=4096")


def test_precision_compiling_and_layout_suit_the_machine():
    assert [derived(10**10, machine)[0].train.precision for machine in (LAPTOP, H100, T4)] == ["fp32", "bf16", "fp16"]
    assert derived(10**10, LAPTOP)[0].train.compile
    assert not derived(10**10, LAPTOP, "train.steps=20")[0].train.compile
    assert not derived(10**10, replace(LAPTOP, can_compile=False))[0].train.compile
    assert derived(10**12, H100, "llama-1b")[0].train.zero == 1
    assert derived(10**12, replace(H100, gpus=8), "llama-8b")[0].train.zero > 1
    assert derived(10**12, H100, "llama-8b")[0].train.offload


@given(
    st.integers(300, 10**12),
    st.sampled_from([LAPTOP, H100, T4]),
    st.sampled_from(
        [
            "seed=1",
            "train.steps=30",
            "train.epochs=2",
            "train.minutes=5",
            "model.heads=3",
            "model.kv_heads=3",
            "model.family=gpt",
            "train.batch_tokens=1000",
        ]
    ),
)
def test_a_derived_recipe_derives_nothing_more_on_another_machine(tmp_path_factory, tokens, hardware, setting):
    recipe, _ = derived(tokens, hardware, "tokenizer.vocab_size=4096", setting)
    path = tmp_path_factory.getbasetemp() / "derived.yaml"
    path.write_text(recipe.to_yaml())
    assert derived(tokens, LAPTOP, path)[0].flat() == recipe.flat()


def test_the_rate_warms_up_holds_and_decays():
    for warmup, decay in ((2, 0.4), (0.2, 4)):
        schedule = Schedule(load("train.steps=10", f"train.warmup={warmup}", f"train.decay={decay}").train, 1, Origin())
        assert [schedule.rate(done, 0) for done in range(10)] == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])


def test_a_budget_in_minutes_ends_by_the_clock_or_at_the_cap_on_repeats():
    train = load("train.minutes=1", "train.batch_tokens=10", "train.warmup=0", "train.decay=0.5").train
    schedule = Schedule(train, 2000, Origin())
    assert [schedule.rate(5, seconds) for seconds in (0, 30, 45)] == [1, 1, 0.5]
    assert schedule.progress(5, 60) == schedule.progress(200, 1) == 1
