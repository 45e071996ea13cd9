"""Finds and reads config files as people write them."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from certlight.certify.errors import InputError

SHIPPED = Path(__file__).parents[1] / "configs"
FRACTION = re.compile(r"[-+]?\d+(\.\d*)? ?/ ?0*[1-9]\d*(\.\d*)?$")


def fraction(text: str) -> float:
    top, _, bottom = text.partition("/")
    return float(top) / float(bottom or 1)


class Loader(yaml.SafeLoader):
    """Reads 2/255 and 1e-4 as numbers, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for i, (key, _) in enumerate(node.value):
            if key.value in keys[:i]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


for _pattern in (FRACTION, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")):
    Loader.add_implicit_resolver("!number", _pattern, list("-+.0123456789"))
Loader.add_constructor("!number", lambda _, node: fraction(node.value))


def find(name: str) -> Path:
    """A file, or else the shipped recipe `NAME`, `NAME.yaml` or `configs/NAME.yaml`."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    if str(path.parent) in (".", "configs") and shipped.is_file():
        return shipped
    recipes = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.yaml")))
    raise InputError(f"the config {name} is not a file; give one, or a shipped recipe: {recipes}")


def read(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    try:
        # Given bytes, YAML tells UTF-8 from UTF-16 by the byte-order mark.
        config = yaml.load(data, Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}; mend the YAML") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8; save it in that encoding") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(key, {}), dict) for key in ("model", "trainer")):
        raise InputError(f"{path} is not a recipe; it needs model, data or trainer, each with settings indented below")
    return config
