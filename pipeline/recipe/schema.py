"""Every key of a recipe, with its meaning and its range."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import takewhile
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from models import FAMILIES
from models.config import ModelConfig
from pipeline.data.reading.model import Reading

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
    """An entry of `data.train` or `data.val`. A bare name is one with only a path."""

    path: str = Field(min_length=1)
    weight: Positive | None = None
    field: str | None = None
    split: str | None = None
    encoding: str | None = None

    @model_validator(mode="before")
    @classmethod
    def from_name(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer
    def to_name(self) -> str | dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given if len(given) > 1 else self.path


InputList = Annotated[list[Input], BeforeValidator(listed)]


class Data(Section):
    train: InputList = key("Inputs or shard folders. Entries of {path, weight} make a mixture.", [])
    val: InputList = key("Held-out text. Left out: 5% of the training text, up to 2 MiB for each source.", [])
    field: str = key("A record's text. Dots reach into nested records.", "text", min_length=1)
    split: str | None = key("Cut text files into documents: line, paragraph, or a separator.", min_length=1)
    encoding: str = key("How the files' text is encoded.", "utf-8")
    skip_bad: bool = key("List bad records in bad-records.jsonl, and go on.", False)

    @property
    def is_mixture(self) -> bool:
        return any(entry.weight for entry in self.train)

    def reading(self, entry: Input) -> Reading:
        return Reading(
            entry.field or self.field, entry.split or self.split, entry.encoding or self.encoding, self.skip_bad
        )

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
    family: Literal[FAMILIES] = key("The architecture. Left out: qwen3.")  # type: ignore[valid-type]
    layers: Count = key("Transformer blocks.")
    width: Count = key("Width of the residual stream.")
    heads: Count = key("Attention heads. They must divide the width.")
    kv_heads: Count = key("Key and value heads, fewer for grouped queries. They must divide the heads.")
    head_width: Count | None = key("llama and qwen3 only: the width of a head. Left out: the width over the heads.")
    ffn_width: Count = key("Inner width of each feed-forward layer.")
    context: Count = key("Tokens in one sequence.")
    max_context: Count | None = key("The context that the exported model declares, if that is longer.")
    vocab_size: Count | None = key("Rows in the token table, if more than the tokenizer has.")
    start_id: int | None = key("An id that begins each prompt and each scored document, as in Llama 3.", ge=0)
    dropout: float = key("Left out: none, unless the run repeats its text.", ge=0, lt=1)
    tie_embeddings: bool = key("Use the token table as the output head. Left out: false.")
    qkv_bias: bool = key("gpt only: biases on queries, keys and values. Left out: false.")
    rope_theta: Positive = key("llama and qwen3 only: the base of the rotary angles.")
    rope_factor: Positive | None = key("Llama 3's rope scaling: how many times the slow rotations are slowed.")
    rope_original_context: Count | None = key("With rope_factor: the context before scaling. Left out: 8192.")
    rope_low_turns: Positive | None = key("With rope_factor: fewer turns in that context are slow. Left out: 1.")
    rope_high_turns: Positive | None = key("With rope_factor: more turns than this are spared. Left out: 4.")
    norm_eps: Positive = key("Added to the variance in each norm.")

    def config(self, vocab_size: int) -> ModelConfig:
        shape = self.model_dump(exclude_none=True, exclude={"init_from"})
        shape["vocab_size"] = max(vocab_size, self.vocab_size or 0)
        return ModelConfig(**shape)


class Train(Section):
    tokens: Count | None = key("Budget in tokens, rounded up to whole steps.")
    steps: Count | None = key("Budget in optimizer steps.")
    epochs: Positive | None = key("Budget in passes over the training text.")
    minutes: Positive | None = key("Budget in training time, summed over restarts.")
    max_epochs: Positive = key("Most passes over the text, where the budget is in minutes or is left out.")
    batch_tokens: Count = key("Tokens per step over all ranks: a multiple of the context.")
    micro_batch: Count = key("Most sequences in one forward pass. Left out: as many as fit.")
    prime: bool = key("Start a new qwen3 able to predict bigrams and to copy. Left out: if it is small.")
    shortlist: int = key("Tokens that a step's loss compares: its own, and a sample of the rest. 0: all.", ge=0)
    optimizer: Literal["muon", "shampoo", "adamw"] = key(
        "For the matrices: muon, shampoo or adamw. The rest use AdamW."
    )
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
    options: Names | None = key("Options for sbatch. Left out: slurm.options.")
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


def conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Values that are each valid but do not go together, as a key and what is wrong. Keys are dotted."""
    for section, names in ALTERNATIVES.items():
        given = [f"{section}.{name}" for name in names if f"{section}.{name}" in values]
        if len(given) > 1:
            yield given[-1], f"{' and '.join(given)} are alternatives. Give only one of them."
    for name in ("data.train", "data.val"):
        weighted = [isinstance(entry, dict) and "weight" in entry for entry in values[name]]
        if any(weighted) and (name == "data.val" or not all(weighted)):
            yield name, "weights go on every entry of data.train or on none, and never on data.val."
    if values.get("model.rope_low_turns", 1) >= values.get("model.rope_high_turns", 4):
        yield next(name for name in values if name.endswith("_turns")), "the low turns must be fewer than the high."
    if values["tokenizer.special_tokens"] and "tokenizer.name" in values:
        yield "tokenizer.special_tokens", "a named tokenizer has its own. Leave out one of the two."
    for whole_key, part_key in (("model.width", "model.heads"), ("model.heads", "model.kv_heads")):
        whole, part = values.get(whole_key), values.get(part_key)
        if whole and part and whole % part and not (whole_key == "model.width" and "model.head_width" in values):
            fitting = ", ".join(str(count) for count in range(1, min(whole, 64) + 1) if whole % count == 0)
            yield part_key, f"{part} does not divide {whole_key} ({whole}). Use one of {fitting}."
    width, heads = values.get("model.width"), values.get("model.heads")
    if values.get("model.family") == "gpt":
        if heads and values.get("model.kv_heads", heads) != heads:
            yield "model.kv_heads", "gpt has no grouped queries. Leave it out, or use llama or qwen3."
        for name in (name for name in values if name.startswith(("model.rope_", "model.head_width"))):
            yield name, "gpt has no such setting. Leave it out, or use llama or qwen3."
    else:
        if values.get("model.qkv_bias"):
            yield "model.qkv_bias", "only gpt has these biases. Leave it out, or set model.family=gpt."
        name = "model.head_width" if "model.head_width" in values else "model.heads"
        head_width = values.get("model.head_width") or (width and heads and width % heads == 0 and width // heads)
        if head_width and head_width % 2:
            yield name, f"rotary positions need an even width per head, not {head_width}. Change it."
    batch, context = values.get("train.batch_tokens"), values.get("model.context")
    if batch and context and batch % context:
        nearest = max(round(batch / context), 1) * context
        yield "train.batch_tokens", f"{batch} is not a multiple of model.context ({context}). Use {nearest}."
