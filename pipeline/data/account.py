"""The account that each command ends with: the documents read equal those kept plus those dropped."""

from collections.abc import Mapping
from typing import Any

from pipeline.console import say


def account(counts: Mapping[str, int], files_left_out: int = 0) -> dict[str, Any]:
    """`counts` has "kept", and each reason for dropping."""
    dropped = {reason: count for reason, count in sorted(counts.items()) if count and reason != "kept"}
    return {
        "read": sum(counts.values()),
        "kept": counts.get("kept", 0),
        "dropped": dropped,
        "files_left_out": files_left_out,
    }


def tell(figures: dict[str, Any]) -> None:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in figures["dropped"].items())
    say(
        f"Documents: {figures['read']:,} read = {figures['kept']:,} kept + {sum(figures['dropped'].values()):,} dropped"
        + (f" ({reasons})." if reasons else ".")
        + (f" Files of other kinds left out: {figures['files_left_out']:,}." if figures["files_left_out"] else "")
    )
