"""Finds and reads config files as people write them."""

import re
from collections.abc import Collection, Hashable, Mapping
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from certlight.certify.errors import InputError
from certlight.certify.limits import read_at_most
from certlight.certify.migrations import current_config

SHIPPED = Path(__file__).parents[1] / "configs"
FRACTION = re.compile(r"[-+]?\d+(\.\d*)? ?/ ?0*[1-9]\d*(\.\d*)?$")
MAX_BYTES = 2**24
MAX_VALUES = 2**22
MAX_DEPTH = 50
HEADER = "# pytorch_lightning=="  # how a run's config.yaml begins


def fraction(text: str) -> float:
    top, _, bottom = text.partition("/")
    return float(top) / float(bottom or 1)


class Loader(yaml.SafeLoader):
    """Reads 2/255 and 1e-4 as numbers, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        check_size("the YAML", node)
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    """Quotes text that `Loader` would read as a number, such as a folder called 1/2."""


for _pattern in (FRACTION, re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")):
    Loader.add_implicit_resolver("!number", _pattern, list("-+.0123456789"))
    _Dumper.add_implicit_resolver("!number", _pattern, list("-+.0123456789"))
Loader.add_constructor("!number", lambda _, node: fraction(node.value))


def check_size(what: Path | str, settings: Any) -> None:
    """Aliases, in YAML or in a pickle, let a few lines stand for billions of values."""
    level = [settings]
    count = 0
    for _ in range(MAX_DEPTH):
        containers = [parts for value in level if (parts := _parts(value))]
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise InputError(f"{what} holds over {MAX_VALUES:,} settings, once its aliases are written out; drop some")
        level = list(chain.from_iterable(containers))
        if not level:
            return
    raise InputError(f"{what} is nested too deeply; no setting lies more than a few levels down")


def _parts(value: Any) -> Collection[Any]:
    if isinstance(value, yaml.CollectionNode):
        return value.value
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def parse(text: str | bytes) -> Any:
    """Given bytes, YAML tells UTF-8 from UTF-16 by the byte-order mark."""
    try:
        return yaml.load(text, Loader)
    except RecursionError:
        raise InputError("the YAML is nested too deeply; no setting lies more than a few levels down") from None


def dump(settings: Any) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def find(name: str) -> Path:
    """A file, or else the shipped recipe `NAME`, `NAME.yaml` or `configs/NAME.yaml`."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = SHIPPED / f"{path.name.removesuffix('.yaml')}.yaml"
    if str(path.parent) in (".", "configs") and shipped.is_file():
        return shipped
    recipes = [file.stem for file in SHIPPED.glob("*.yaml")]
    nearest = ", ".join(get_close_matches(path.stem, recipes, cutoff=0))
    raise InputError(
        f"the config {name} is not a file; give one, or a shipped recipe such as {nearest} (`fit --help` lists all)"
    )


def _remedy(content: bytes) -> str:
    """Editors and web pages bring in characters that look like spaces."""
    if re.search(rb"^ *\t", content, re.MULTILINE):
        return "indent with spaces, not with tabs"
    if "\N{NO-BREAK SPACE}".encode() in content:
        return "replace the file's no-break spaces by plain ones"
    return "mend the YAML"


def is_of_a_run(path: Path) -> bool:
    """Whether it is a file that begins as a run's `config.yaml` does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return HEADER.encode() in file.read(100)


def read(path: Path) -> dict[str, Any]:
    try:
        content = read_at_most(path, MAX_BYTES)
        config = parse(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}; {_remedy(content)}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not text in UTF-8; save it in that encoding") from None
    if not isinstance(config, dict) or not all(isinstance(config.get(key, {}), dict) for key in ("model", "trainer")):
        raise InputError(f"{path} is not a recipe; it needs model, data or trainer, each with settings indented below")
    return current_config(config) if HEADER.encode() in content[:100] else config
