"""Reading YAML as its author meant it, where YAML 1.1 would read something else."""

import re
from pathlib import Path
from typing import Any

import yaml

from hvdtrain.errors import InputError

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_MISREAD = (_INT, _FLOAT, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
_INT_PATTERN = re.compile(r"[-+]?\d+(_\d{3})*$")
_FLOAT_PATTERN = re.compile(r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.inf|\.nan)$")


class _Loader(yaml.SafeLoader):
    """2e-3 is a number, 010 is ten, 1:30:00 and dates are text, and a key may appear only once."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _MISREAD]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f'"{key.value}" is given twice', key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either YAML 1.1 or `_Loader` would take for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _reader in (_Loader, _Dumper):
    _reader.add_implicit_resolver(_INT, _INT_PATTERN, list("-+0123456789"))
    _reader.add_implicit_resolver(_FLOAT, _FLOAT_PATTERN, list("-+.0123456789"))
_Loader.add_constructor(_INT, lambda loader, node: int(node.value))


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check the YAML there."
        raise InputError(f"{origin}{line}: {error.problem}. {hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not a YAML text file ({str(error).splitlines()[0]}).") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a YAML file.") from None
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    # Text pasted from a web page or a chat brings no-break spaces, and DOS editors an end mark.
    values = parse_yaml(text.replace("\xa0", " ").rstrip("\x1a"), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold keys and values, such as `batch_size: 64`.")
    return values


def to_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
