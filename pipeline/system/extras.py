from importlib.util import find_spec

from pipeline.errors import UserError


def require_extra(extra: str, module: str, wanted_by: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"{wanted_by} needs {module}, which is not installed. In fromzero's folder, run: pip install '.[{extra}]'"
        )
