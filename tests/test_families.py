"""The encoder-decoder, the post-norm decoder and BERT, trained on two ranks, against their classes in transformers."""

import pytest
import sacrebleu
import torch
import torch.nn.functional as F
import transformers
from examples import family_recipes, labelled, pairs, write_aligned, write_table
from jobs import train_all
from sklearn.metrics import f1_score
from support import assert_same_run, invoke, largest_difference, metrics, refusal, report, settings, stock, weights

from models.layers.head import UNSCORED
from pipeline.data.sharding.shards import Shards
from pipeline.evaluate.examples import overlap
from pipeline.formats.locate import open_model
from pipeline.objectives.choosing import source_for
from pipeline.train.checkpoints.checkpoint import Origin, newest
from pipeline.train.ranks.world import World

pytestmark = pytest.mark.xdist_group("families")

CLASSES = {
    "decoder": "OPTForCausalLM",
    "transformer": "MarianMTModel",
    "bert": "BertForPreTraining",
    "classifier": "BertForSequenceClassification",
}
TEST_PAIRS = pairs(24, seed=1)
TEXTS = ["old boat merry", "lamp"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("runs"), []
    for name, recipe in family_recipes(folder).items():
        brief, dropout = {"train.steps": 8, "checkpoint.every_steps": 7}, {"model.dropout": 0.1, "train.zero": 2}
        layers = [
            (f"{name}-zero1", brief),
            (
                f"{name}-zero3",
                brief | {"train.zero": 3, "train.micro_batch": 1, "train.activation_checkpointing": "true"},
            ),
            (f"{name}-stopped", brief | dropout | {"train.stop_at": 3}),
            (f"{name}-stopped", brief | dropout),
            (f"{name}-unbroken", brief | dropout),
            (name, {"train.steps": 100, "train.batch_tokens": 448} if name in ("transformer", "classifier") else {}),
        ]
        jobs += [settings(recipe, layer, {"out": folder / out}) for out, layer in layers]
    train_all(jobs, ranks=2)
    for name in CLASSES:
        invoke("export", folder / name, "--out", folder / f"{name}-hf")
    return folder


@pytest.mark.parametrize("name", ["transformer", "bert", "classifier"])
def test_the_configs_agree_on_the_special_ids(runs, name):
    model, tokenizer = stock(runs / f"{name}-hf")
    assert model.config.pad_token_id == tokenizer.pad_token_id is not None
    if name == "transformer":
        assert model.config.eos_token_id == model.generation_config.eos_token_id == tokenizer.eos_token_id


def their_logits(model, tokenizer, texts):
    """With the inputs, which their tokenizer has framed and padded."""
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.arange(9).repeat(len(texts), 1)
    return inputs, model(**inputs)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("form", ["", "-hf"], ids=["run", "imported again"])
def test_the_stock_class_gives_our_logits_and_padding_changes_nothing(runs, name, form):
    theirs, tokenizer = stock(runs / f"{name}-hf")
    assert type(theirs).__name__ == CLASSES[name]
    inputs, expected = their_logits(theirs, tokenizer, TEXTS)
    ours, lengths = open_model(f"{runs / name}{form}").load(), inputs["attention_mask"].sum(dim=1)

    def logits(ids, lengths):
        if name == "transformer":
            return [ours(ids, lengths, inputs["decoder_input_ids"][: len(ids)])]
        if name == "decoder":
            return [ours(ids)[:, :2]]
        hidden = ours.hidden(ids, lengths)
        at_masks = [ours.head(ours.at_masks(hidden, torch.arange(2).repeat(len(ids), 1)))] if name == "bert" else []
        return [*at_masks, ours.classify(hidden)]

    wanted = (
        [expected.prediction_logits[:, :2], expected.seq_relationship_logits] if name == "bert" else [expected.logits]
    )
    wanted = [wanted[0][:, :2]] if name == "decoder" else wanted
    assert lengths[1] < lengths[0]
    torch.testing.assert_close(logits(inputs["input_ids"], lengths), wanted, atol=1e-4, rtol=0)
    alone = logits(inputs["input_ids"][1:, : lengths[1]], lengths[1:])
    torch.testing.assert_close(alone, [each[1:] for each in wanted], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", CLASSES)
def test_a_steps_loss_and_gradient_are_the_stock_classs(runs, name, tmp_path):
    """Marian shifts the targets by itself, so this fails unless ours are shifted exactly once."""
    run = runs / f"{name}-zero3"
    invoke("export", run / "checkpoints" / "step-000007", "--out", tmp_path)
    theirs, saved = stock(tmp_path)[0], newest(run)
    recipe = saved.recipe.model_copy(deep=True)
    recipe.train.micro_batch = 999
    source = source_for(Shards(run / "shards"), recipe, World(0, 1, 0, 1), Origin())
    ((tokens, second, third, *rest),) = source.at(8).passes
    for tensor, parameter in theirs.named_parameters():
        parameter.requires_grad_("embed_positions" not in tensor)
    for module in theirs.modules():
        module.padding_idx = None
    if name == "decoder":
        loss = F.cross_entropy(theirs(tokens).logits.mT, second)
    elif name == "bert":
        labels = torch.full_like(tokens, UNSCORED).scatter(1, rest[0], rest[1])
        loss = theirs(tokens, token_type_ids=third, labels=labels, next_sentence_label=rest[2]).loss
    else:
        output = theirs(tokens, torch.arange(tokens.shape[1]) < second[:, None], labels=rest[0])
        loss = F.cross_entropy(output.logits.mT, rest[0], label_smoothing=0.1) if name == "transformer" else output.loss
    loss.backward()
    expected = loss.item(), torch.nn.utils.clip_grad_norm_(theirs.parameters(), torch.inf).item()
    assert (metrics(run)[7]["loss"], metrics(run)[7]["grad_norm"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", CLASSES)
def test_layouts_agree_and_a_resumed_run_is_exact(runs, name):
    first, second = (metrics(runs / f"{name}-zero{zero}") for zero in (1, 3))
    assert [line["loss"] for line in first] == pytest.approx([line["loss"] for line in second], abs=1e-4)
    assert first[-1]["val_loss"] == pytest.approx(second[-1]["val_loss"], abs=1e-4)
    assert_same_run(runs / f"{name}-stopped", runs / f"{name}-unbroken")
    assert largest_difference(weights(runs / f"{name}-unbroken"), weights(runs / f"{name}-zero1")) > 1e-3


@pytest.mark.parametrize("name", CLASSES)
def test_eval_gives_the_runs_own_held_out_loss_and_the_report_is_written(runs, name):
    run = runs / f"{name}-zero1"
    checkpoint = run / "checkpoints" / "step-000008"
    assert report("eval", checkpoint)["loss"] == pytest.approx(metrics(run)[-1]["val_loss"], abs=1e-4)
    invoke("report", run, "--prompt", "old [MASK] <b>")
    assert "old [MASK] &lt;b&gt;" in (run / "report.html").read_text()


@pytest.mark.parametrize("name", CLASSES)
def test_attention_weights_are_the_stock_classs(runs, name):
    theirs, tokenizer = stock(runs / f"{name}-hf", attn_implementation="eager")
    inputs, target = tokenizer(TEXTS[0], return_tensors="pt"), []
    if name == "transformer":
        target = ["--target", "zwei alt"]
        inputs["decoder_input_ids"] = tokenizer("zwei alt", return_tensors="pt").input_ids.roll(1)
    output = theirs(**inputs, output_attentions=True)
    maps = report("inspect", runs / name, "--attention", TEXTS[0], *target)["attention"]
    assert len(maps) == (6 if target else 2)
    for each in maps:
        expected = output["attentions" if each["kind"] == "self" else f"{each['kind']}_attentions"][each["layer"]][0]
        torch.testing.assert_close(torch.tensor(each["weights"]), expected, atol=1e-5, rtol=0)
        assert (len(each["queries"]), len(each["keys"])) == expected.shape[1:]
    assert TEXTS[0] in "".join(maps[0]["keys"])


def test_the_page_draws_every_head_and_keeps_text_as_text(runs, tmp_path):
    invoke("inspect", runs / "transformer", "--attention", "old <i>", "--out", tmp_path / "maps.html")
    page = (tmp_path / "maps.html").read_text()
    assert page.count("data:image/png") == 3 * 2 * 4 and "Layer 1, cross attention" in page
    assert "<i>" not in page and "><</text>" not in page
    assert "Shorten it" in refusal("inspect", runs / "bert", "--attention", "long " * 99)


@pytest.mark.parametrize("beams", [1, 2, 5])
@pytest.mark.parametrize("most", [4, 32])
def test_beam_search_is_transformers(runs, tmp_path, beams, most):
    write_aligned(tmp_path, TEST_PAIRS)
    theirs, tokenizer = stock(runs / "transformer-hf")
    inputs = tokenizer([source for source, _ in TEST_PAIRS], return_tensors="pt", padding=True)
    expected = tokenizer.batch_decode(
        theirs.generate(**inputs, num_beams=beams, max_length=most + 1), skip_special_tokens=True
    )
    options = "--prompts", tmp_path / "pairs.en", "--beams", beams, "--max-tokens", most, "--batch-size", 10
    assert invoke("generate", runs / "transformer", *options).stdout.splitlines() == expected


def test_translations_keep_their_lines_and_get_sacrebleus_scores(runs, tmp_path):
    write_aligned(tmp_path, [TEST_PAIRS[0], ("", ""), *TEST_PAIRS[1:]])
    lines = invoke("generate", runs / "transformer", "--prompts", tmp_path / "pairs.en").stdout.splitlines()
    assert lines.pop(1) == ""
    figures = report("eval", runs / "transformer", "--source", tmp_path / "pairs.en", "--target", tmp_path / "pairs.de")
    references = [[target for _, target in TEST_PAIRS]]
    assert figures["bleu"] == pytest.approx(sacrebleu.corpus_bleu(lines, references).score)
    assert figures["chrf"] == pytest.approx(sacrebleu.corpus_chrf(lines, references).score)
    assert figures["chrf"] > 50 and figures["bleu"] > 0 and figures["examples"] == 24


@pytest.mark.parametrize(
    ("reference", "output", "split"),
    [
        ("The old dog runs in the park.", "The old dog runs in the field.", "13a"),
        ("一只老狗在公园里跑。", "一只老狗在田野里跑。", "zh"),
        ("年老いた犬が公園を走っています。", "年老いた犬が野原を走っています。", "char"),
        ("หมาแก่วิ่งในสวนสาธารณะ", "หมาแก่วิ่งในทุ่งนา", "char"),
    ],
)
def test_bleu_gives_credit_in_scripts_without_spaces(reference, output, split):
    figures = overlap([output], [reference])
    assert f"|tok:{split}|" in figures["signature"]
    assert figures["bleu"] == sacrebleu.corpus_bleu([output], [[reference]], tokenize=split).score > 30


def test_a_classifiers_labels_and_scores_are_transformers_and_sklearns(runs, tmp_path):
    rows = [*labelled(30, seed=3), ("merry", "sad"), ("grey", "10"), ("old " * 40, "10")]
    table = write_table(tmp_path / "test.tsv", rows)
    classify = transformers.pipeline("text-classification", str(runs / "classifier-hf"), device="cpu")
    expected = classify([text for text, _ in rows], truncation=True)
    ours = report("predict", runs / "classifier", table)["predictions"]
    labels, truth = [each["label"] for each in ours], [label for _, label in rows]
    assert labels == [each["label"] for each in expected]
    chances = [each["probabilities"][each["label"]] for each in ours]
    assert chances == pytest.approx([each["score"] for each in expected], abs=1e-3)
    figures = report("eval", runs / "classifier", "--text", table)
    assert 0.6 < figures["accuracy"] == sum(map(str.__eq__, labels, truth)) / len(rows) < 1
    assert figures["f1"] == pytest.approx(f1_score(truth, labels, average="macro"))
    assert figures["cut"] == sum(len(classify.tokenizer(text).input_ids) > 16 for text, _ in rows) > 0
    bare = write_table(tmp_path / "bare.tsv", [row[::-1] for row in rows], header=None)
    assert report("eval", runs / "classifier-hf", "--text", bare, "--field", 1, "--label", 0)["f1"] == figures["f1"]
    write_table(table, [*rows[:1], ("new", "cross")])
    assert "test.tsv, line 3: the label 'cross'" in refusal("eval", runs / "classifier", "--text", table)


def test_masks_are_filled_as_in_transformers(runs, tmp_path):
    texts = ["Ada [MASK] 12 [MASK].", "[MASK] sells"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    fill = transformers.pipeline("fill-mask", str(runs / "bert-hf"), device="cpu")
    ours = report("predict", runs / "bert", tmp_path / "texts.txt")["predictions"]
    for words, expected in zip(
        [words for each in ours for words in each["masks"]], [*fill(texts[0]), fill(texts[1])], strict=True
    ):
        assert [each["id"] for each in words] == [each["token"] for each in expected]
        assert [each["probability"] for each in words] == pytest.approx([each["score"] for each in expected], abs=1e-5)
    assert report("predict", runs / "bert", texts[1])["predictions"][0]["masks"][0][0]["id"] == words[0]["id"]


def test_a_command_that_a_model_cannot_serve_is_refused(runs, tmp_path):
    assert "has no [MASK]" in refusal("predict", runs / "bert", "no mask here")
    assert "this is an encoder-decoder" in refusal("predict", runs / "transformer", "a b")
    assert "this is a classifier" in refusal("generate", runs / "classifier")
    assert "--beams is for an encoder-decoder" in refusal("generate", runs / "decoder", "--beams", 2)
    assert "--source and --target" in refusal("eval", runs / "transformer", "--text", runs / "pairs.en")
    assert "no architecture" in refusal("export", runs / "bert", "--out", tmp_path / "model.gguf")


def test_a_real_opt_and_a_headless_bert_are_not_taken_for_ours(runs, tmp_path):
    theirs, tokenizer = stock(runs / "decoder-hf")
    theirs.model.decoder.embed_positions.weight.add_(0.01)
    body = stock(runs / "bert-hf")[0].bert
    for name, model in (("opt", theirs), ("body", body)):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    assert "has learnt its model.decoder.embed_positions" in refusal("generate", tmp_path / "opt")
    assert "only as a model.init_from" in refusal("predict", tmp_path / "body", "a [MASK]")


def test_the_shipped_transformer_is_the_papers_base_model():
    found = report("inspect", "transformer", "tokenizer.vocab_size=37000")
    assert [found[name] for name in ("width", "heads", "layers", "ffn_width")] == [512, 8, 6, 2048]
    with torch.device("meta"):
        theirs = torch.nn.Transformer()  # which adds a norm after each stack
    assert found["parameters"] == sum(each.numel() for each in theirs.parameters()) - 4 * 512 + 37_000 * 512
    assert sum(each["share"] for each in found["tensors"]) == pytest.approx(1)
