"""Tasks from local files: the harness's own YAML, or JSON Lines in the shapes that such sets usually have."""

from pathlib import Path
from typing import Any

from pipeline.data.reading.inputs import describe
from pipeline.data.reading.model import Bad, Reading
from pipeline.data.reading.reader import items_of, whole
from pipeline.errors import UserError

# The fields of a question, its choices, and the number of the right one.
CHOICE_SHAPES = [("query", "choices", "gold"), ("ctx", "endings", "label")]
SHAPES = "{context, continuation}, {query, choices, gold} or {ctx, endings, label}"


def is_task_file(name: str) -> bool:
    return Path(name).suffix in (".yaml", ".yml", ".jsonl", ".json")


def question_of(record: Any) -> dict[str, Any] | None:
    if not isinstance(record, dict):
        return None
    if all(isinstance(record.get(name), str) for name in ("context", "continuation")):
        is_apart = record["continuation"][:1].isspace() or record["context"][-1:].isspace()
        return {"question": record["context"], "answer": ("" if is_apart else " ") + record["continuation"]}
    for question, choices, gold in (map(record.get, shape) for shape in CHOICE_SHAPES):
        has_choices = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
        if isinstance(question, str) and has_choices and str(gold) in map(str, range(len(choices or ()))):
            return {"question": question, "choices": choices, "answer": int(str(gold))}
    return None


def task_of(name: str) -> str | dict[str, Any]:
    """As the harness takes it: the path of a YAML file, or a task's settings."""
    path = Path(name).expanduser().absolute()
    if not path.is_file():
        raise UserError(f"There is no task file {name}. Check the path.")
    if path.suffix in (".yaml", ".yml"):
        return str(path)
    questions: list[dict[str, Any]] = []
    for line, record, _ in items_of(whole(describe(str(path), Reading())), every_field=True):
        question = question_of(record)
        if not question or question.keys() != (questions[0] if questions else question).keys():
            problem = record.problem if isinstance(record, Bad) else f"every record must have the same one of {SHAPES}."
            raise UserError(f"{name}, line {line + 1}: {problem}")
        questions.append(question)
    if not questions:
        raise UserError(f"{name} is empty. Each of its lines should be one of {SHAPES}.")

    from datasets import Dataset

    task = {
        "task": path.stem,
        "custom_dataset": lambda **_: {"test": Dataset.from_list(questions)},
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    if "choices" in questions[0]:
        return task | {"output_type": "multiple_choice", "doc_to_choice": "choices"}
    return task | {"output_type": "loglikelihood", "target_delimiter": ""}
