"""Every key of a recipe, with its meaning and its range."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import takewhile
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from models import FAMILIES
from models.config import ModelConfig
from models.traits import traits_of
from pipeline.data.reading.model import Reading
from pipeline.train.optimizers import OPTIMIZERS

LEAST_VOCAB_SIZE = 257  # every byte, and the end of text
BUDGETS = ("tokens", "steps", "epochs", "minutes")
# Keys of which a recipe gives at most one.
ALTERNATIVES = {
    "train": BUDGETS,
    "tokenizer": ("name", "vocab_size"),
    "checkpoint": ("every_steps", "every_minutes"),
}


def whole_number(value: Any) -> Any:
    """Lets a count be written as 2.5e9."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def precision_name(value: Any) -> Any:
    spellings = {"f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "bfloat16": "bf16"}
    return spellings.get(str(value), value)


Count = Annotated[int, Field(gt=0), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Names = Annotated[list[str], BeforeValidator(listed)]
Duration = Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")]
FamilyName = Literal[FAMILIES]  # type: ignore[valid-type]
OptimizerName = Literal[OPTIMIZERS]  # type: ignore[valid-type]
Precision = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(precision_name)]


def key(description: str, default: Any = None, **limits: Any) -> Any:
    """A key with no default is None until it is derived. Its type is the one that it has from then on."""
    return Field(default, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def fill(self, **derived: Any) -> None:
        """Sets those of these keys that the user left out."""
        for name, value in derived.items():
            if getattr(self, name) is None:
                setattr(self, name, value)


class Input(Section):
    """An entry of `data.train` or `data.val`. A bare name is one with only a path.

    With a path, `source` and `target` are fields. With none they are files, kept here as `path` and `target_path`.
    """

    path: str = Field(min_length=1)
    weight: Positive | None = None
    field: str | None = None
    split: str | None = None
    encoding: str | None = None
    label: str | None = None
    source: str | None = None
    target: str | None = None
    target_path: str | None = Field(None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def from_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and "path" not in value and value.get("source") and value.get("target"):
            names = {"source": "path", "target": "target_path"}
            return {names.get(name, name): each for name, each in value.items()}
        return {"path": value} if isinstance(value, str) else value

    @model_serializer
    def to_name(self) -> str | dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.target_path:
            return {"source": given.pop("path"), "target": given.pop("target_path")} | given
        return given if len(given) > 1 else self.path


InputList = Annotated[list[Input], BeforeValidator(listed)]


class Data(Section):
    train: InputList = key(
        "Inputs or shard folders. {path, weight} is part of a mixture, and {source, target} two aligned files.", []
    )
    val: InputList = key("Held-out text. Left out: 5% of the training text, up to 2 MiB for each source.", [])
    field: str = key(
        "A record's text. Dots reach into nested records. With no header, a column's number.", "text", min_length=1
    )
    label: str | None = key("For a classifier: the field that has a record's label.", min_length=1)
    source: str | None = key("For pairs: the field that has a record's source. Left out: data.field.", min_length=1)
    target: str | None = key("For pairs: the field that has a record's target.", min_length=1)
    split: str | None = key("Cut text files into documents: line, paragraph, or a separator.", min_length=1)
    encoding: str = key("How the files' text is encoded.", "utf-8")
    skip_bad: bool = key("List bad records in bad-records.jsonl, and go on.", False)

    @property
    def is_mixture(self) -> bool:
        return any(entry.weight for entry in self.train)

    def reading(self, entry: Input) -> Reading:
        encoding = entry.encoding or self.encoding
        if entry.target_path:
            return Reading("source", None, encoding, self.skip_bad, "target")
        field = entry.source or entry.field or self.source or self.field
        split, target, label = entry.split or self.split, entry.target or self.target, entry.label or self.label
        return Reading(field, split, encoding, self.skip_bad, target, label)

    def shares(self) -> list[Fraction]:
        """Of each source. They are exact, so that 0.7 and 0.3 give seven samples in ten."""
        weights = [Fraction(str(entry.weight)) for entry in self.train] if self.is_mixture else [Fraction(1)]
        return [weight / sum(weights) for weight in weights]

    def source_names(self) -> list[str]:
        paths = [entry.path for entry in self.train]
        return short_names(paths) if self.is_mixture else [", ".join(paths)]


def short_names(paths: list[str]) -> list[str]:
    """Each path, less the folders that they all share."""
    parts = [path.rstrip("/").split("/") for path in paths]
    levels = zip(*(each[:-1] for each in parts), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = ["/".join(each[shared:]) for each in parts]
    return [name if names.count(name) == 1 else f"{name} ({index + 1})" for index, name in enumerate(names)]


class Clean(Section):
    enabled: bool = key("Clean the training text first. Any key of this section, or `clean: true`, turns it on.", False)
    dedup: Literal["near", "exact", "none"] = key("Which copies to drop: near, exact or none.", "near")
    quality: bool = key("Apply Gopher's quality rules, which suit English prose.", False)
    repetition: bool = key("Apply Gopher's repetition rules.", False)
    languages: Names = key("Keep only these languages, such as en or te.", [])
    mask: bool = key("Replace e-mail and IP addresses.", False)
    against: Names = key("Drop documents that overlap these evaluation sets.", [])


class Tokenizer(Section):
    vocab_size: Annotated[int, BeforeValidator(whole_number)] | None = key(
        "Train a byte-level BPE with this many tokens.", ge=LEAST_VOCAB_SIZE
    )
    name: str | None = key("Use this tokenizer: a tokenizer.json, its folder, a hub name or a tiktoken encoding.")
    special_tokens: Names = key("For a tokenizer that is trained: they take the first ids, in order.", [])


class Model(Section):
    init_from: str | None = key("Start from this model's weights, shape and tokenizer: a run, a folder or a hub name.")
    family: FamilyName = key("The architecture. Left out: qwen3 for text, transformer for pairs, bert for labels.")
    layers: Count = key("Transformer blocks. An encoder-decoder has this many on each side.")
    width: Count = key("Width of the residual stream.")
    heads: Count = key("Attention heads. They must divide the width.")
    kv_heads: Count = key("Key and value heads, fewer for grouped queries. They must divide the heads.")
    head_width: Count | None = key("llama and qwen3 only: the width of a head. Left out: the width over the heads.")
    ffn_width: Count = key("Inner width of each feed-forward layer.")
    context: Count = key("Tokens in one sequence. A longer example is cut.")
    max_context: Count | None = key("The context that the exported model declares, if that is longer.")
    vocab_size: Count | None = key("Rows in the token table, if more than the tokenizer has.")
    start_id: int | None = key("An id that begins each prompt and each scored document, as in Llama 3.", ge=0)
    dropout: float = key("Left out: none, unless the run repeats its text.", ge=0, lt=1)
    label_smoothing: float | None = key(
        "Share of each training target that is spread over all others. Left out: 0.1 for transformer, else 0.",
        ge=0,
        lt=1,
    )
    labels: Names | None = key("A classifier's labels, in the order of their ids. Left out: those in the data.")
    tie_embeddings: bool = key("Use the token table as the output head. Left out: false, if the family has a choice.")
    qkv_bias: bool = key("gpt only: biases on queries, keys and values. Left out: false.")
    rope_theta: Positive = key("llama and qwen3 only: the base of the rotary angles.")
    rope_factor: Positive | None = key("Llama 3's rope scaling: how many times the slow rotations are slowed.")
    rope_original_context: Count | None = key(
        "With rope_factor: the context before scaling. Left out: that of model.init_from, or 8192."
    )
    rope_low_turns: Positive | None = key("With rope_factor: fewer turns in that context are slow. Left out: 1.")
    rope_high_turns: Positive | None = key("With rope_factor: more turns than this are spared. Left out: 4.")
    norm_eps: Positive = key("Added to the variance in each norm.")

    @property
    def reads_examples(self) -> bool:
        return bool(self.labels) or "text" not in traits_of(self.family).objectives

    def config(self, vocab_size: int) -> ModelConfig:
        shape = self.model_dump(exclude_none=True, exclude={"init_from"})
        shape["vocab_size"] = max(vocab_size, self.vocab_size or 0)
        return ModelConfig(**shape)


class Lora(Section):
    enabled: bool = key("Train only low-rank adapters. Any key of this section, or `lora: true`, turns it on.")
    rank: Count = key("The inner size of each adapter. Left out: 16.")
    alpha: Positive = key("An adapter's output is scaled by this over the rank. Left out: 32.")
    dropout: float = key("On an adapter's input. Left out: 0.", ge=0, lt=1)
    targets: Annotated[Names, Field(min_length=1)] = key(
        "Linear layers, by the ends of their names in transformers. Left out: all-linear."
    )


class Train(Section):
    tokens: Count | None = key("Budget in tokens, rounded up to whole steps.")
    steps: Count | None = key("Budget in optimizer steps.")
    epochs: Positive | None = key("Budget in passes over the training text.")
    minutes: Positive | None = key("Budget in training time, summed over restarts.")
    max_epochs: Positive = key("Most passes over the text, where the budget is in minutes or is left out.")
    batch_tokens: Count = key("Tokens per step over all ranks. For plain text, a multiple of the context.")
    micro_batch: Count = key(
        "Most sequences in one forward pass, or as many tokens of shorter examples. Left out: as many as fit."
    )
    prime: bool = key(
        "Start a qwen3 able to predict bigrams and copy, or a bert to see its neighbours. Left out: if it is small."
    )
    shortlist: int = key("Tokens that a step's loss compares: its own, and a sample of the rest. 0: all.", ge=0)
    within_documents: bool | None = key("Keep attention inside each document, where a sequence holds several.")
    optimizer: OptimizerName = key("For the matrices: muon, shampoo or adamw. The rest use AdamW.")
    lr: Positive = key("Peak rate of the matrices. The other rates follow it unless given.")
    embedding_lr: Positive = key("Peak rate of the token and position tables.")
    head_lr: Positive = key("Peak rate of the output head, and of a table tied to it.")
    vector_lr: Positive = key("Peak rate of the norms and biases.")
    warmup: Amount = key("Steps of linear warm-up or, below 1, that share of the run.")
    decay: Amount = key("Share of the run over which the rate falls to zero or, above 1, that many steps.")
    weight_decay: Amount = key("Each step shrinks the matrices and the head by this times their rate.")
    clip: Amount = key("Largest gradient norm. 0 turns clipping off.")
    spike_factor: Amount = key("Skip a step whose gradient norm is this many times the usual. 0 skips none.")
    precision: Precision = key("fp32, bf16 or fp16. Master weights and optimizer state are always fp32.")
    eval_every: Count = key("Steps between evaluations. The last step is always evaluated.")
    eval_tokens: Count = key("Most held-out tokens that one evaluation scores.")
    ranks: Count = key("Processes that `run` starts. Left out: every visible GPU, else 1.")
    zero: int = key("ZeRO stage: 1, 2 or 3. Left out: the lowest that fits.", ge=1, le=3)
    offload: bool = key("Keep master weights and optimizer state in host memory. Left out: only if needed.")
    activation_checkpointing: bool = key("Recompute each block in the backward pass. Left out: only if needed.")
    compile: bool = key("Use torch.compile. Left out: where there is a compiler and the run is long enough.")
    deterministic: bool = key("On a GPU, use only kernels that repeat bit for bit. Slower.", False)
    stop_at: Count | None = key("Save and stop at this step. The schedule is unchanged.")
    continue_from: str | None = key("A checkpoint, or a run, for this one to branch from.")
    hang_minutes: Positive = key("End the job when no rank has made progress for this long.", 10)


class Checkpoint(Section):
    every_steps: Count | None = key("Steps between checkpoints.")
    every_minutes: Positive | None = key("Minutes between checkpoints. Left out: 10.")
    keep: Count = key("Newest checkpoints to keep, besides milestones, the best and the one before the decay.", 3)
    keep_every: Count | None = key("Save a milestone, never deleted, at each multiple of this step.")


class CpuJobs(Section):
    parts: Count = key("Most tasks in each job array of the data stages.", 16)
    cores: Count | None = key("Cores for each CPU job. Left out: 8, or all of a smaller node's.")
    time: Duration | None = key("Time limit of each CPU job. Left out: the partition's.")
    options: Names | None = key("Options for sbatch. Left out: slurm.options, less a --gres of GPUs.")
    setup: Names | None = key("Shell lines to run first. Left out: slurm.setup.")
    wrapper: str | None = key("A command to run fromzero in. Left out: slurm.wrapper.")


class Slurm(Section):
    nodes: Count = key("Nodes to train on.", 1)
    gpus: int | None = key("GPUs on each node, with a rank for each. Left out: 1, or 0 on a cluster with none.", ge=0)
    cores: Count | None = key("Cores for each rank. Left out: 4, or its share of a smaller node's.")
    time: Duration | None = key("Time limit of the training job, such as 24:00:00. Left out: the partition's.")
    options: Names = key("Options for sbatch, such as --partition=gpu or --mem=0.", [])
    setup: Names = key("Shell lines to run first, such as `module load cuda`.", [])
    wrapper: str | None = key("A command to run fromzero in, such as `apptainer exec --nv my.sif`.")
    cpu: CpuJobs = Field(default_factory=CpuJobs)


class Recipe(Section):
    out: str = key("The run's folder: new, empty, or this run's own.", min_length=1)
    seed: int = key("Seeds the initial weights, the data order and dropout.", 0, ge=0)
    sample: str | None = key("A prompt that `run` continues at its end, to show the model at work.")
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(listed)] = key(
        "Also log to tensorboard or wandb.", []
    )
    data: Data = Field(default_factory=Data)
    clean: Clean = Field(default_factory=Clean)
    tokenizer: Tokenizer = Field(default_factory=Tokenizer)
    model: Model = Field(default_factory=Model)
    lora: Lora = Field(default_factory=Lora)
    train: Train = Field(default_factory=Train)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    slurm: Slurm = Field(default_factory=Slurm)

    def flat(self) -> dict[str, Any]:
        """The values that are set, by dotted key."""
        return dict(dotted(self.model_dump(exclude_none=True)))

    def to_yaml(self, with_stop: bool = False) -> str:
        """`stop_at` belongs to one start, not to the run."""
        values = self.model_dump(exclude_none=True, exclude=None if with_stop else {"train": {"stop_at"}})
        if not self.clean.enabled:
            del values["clean"]
        if not self.lora.enabled:
            del values["lora"]
        if self.slurm == Slurm():
            del values["slurm"]
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def dotted(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def all_keys(section: Any = Recipe, prefix: str = "") -> dict[str, Any]:
    """Each dotted key, with its pydantic field."""
    keys: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        is_section = hasattr(field.annotation, "model_fields")
        keys |= all_keys(field.annotation, f"{prefix}{name}.") if is_section else {prefix + name: field}
    return keys
