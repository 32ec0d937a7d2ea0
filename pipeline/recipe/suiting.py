"""Fits a recipe's model to its kind of data: plain text, pairs, or labelled text."""

from models.traits import MASK, USUAL_FAMILY, traits_of
from pipeline.data.sharding.labels import unseen
from pipeline.data.sharding.stage import KIND_NAMES
from pipeline.errors import UserError
from pipeline.recipe.schema import Recipe

# An example takes only the room that it needs, so a long context costs nothing.
EXAMPLE_CONTEXT = 512
HOW_TO_GIVE = {
    "text": "leave out source, target and label",
    "pairs": "write data.train={source: a.en, target: a.de}, or name two fields with data.source and data.target",
    "labels": "name the column of labels with data.label",
}


def kind_wanted(recipe: Recipe) -> str:
    """Without a look at the data."""
    return (
        "labels" if recipe.model.labels or recipe.data.label else next(iter(traits_of(recipe.model.family).objectives))
    )


def require_suitable(recipe: Recipe, kind: str) -> None:
    family, train = recipe.model.family or USUAL_FAMILY[kind], recipe.train
    objectives = traits_of(family).objectives
    if kind not in objectives:
        wanted = next(iter(objectives))
        raise UserError(
            f"A {family} model trains on {' or '.join(KIND_NAMES[each] for each in objectives)}, but the data is "
            f"{KIND_NAMES[kind]}. Use a {USUAL_FAMILY[kind]} model, or {HOW_TO_GIVE[wanted]}."
        )
    unusable = {
        "train.shortlist": train.shortlist and objectives[kind] != "next_token",
        "train.within_documents": train.within_documents and objectives[kind] != "next_token",
        f"a sample with no {MASK}": objectives[kind] == "masked"
        and recipe.sample is not None
        and MASK not in recipe.sample,
        "model.labels": recipe.model.labels and kind != "labels",
        "a weight in data.train": recipe.data.is_mixture and kind != "text",
        "clean": recipe.clean.enabled and kind != "text",
    }
    if name := next((name for name, is_given in unusable.items() if is_given), None):
        raise UserError(f"A {family} model on {KIND_NAMES[kind]} cannot use {name}. Leave that out.")


def suit(recipe: Recipe, kind: str, labels: list[str]) -> None:
    require_suitable(recipe, kind)
    model = recipe.model
    model.fill(family=USUAL_FAMILY[kind])
    if kind != "text":
        model.fill(context=min(EXAMPLE_CONTEXT, model.max_context or EXAMPLE_CONTEXT))
    if kind == "labels":
        model.fill(labels=labels)
        known = model.labels or []
        if strange := set(labels) - set(known):
            raise unseen(min(strange), known, "data.train")
