"""The YAML of a case file, in which `no`, `12:30`, `007` and dates stay text."""

import json
import re
from typing import Any

import yaml

from retinue.definitions import Problem
from retinue.definitions.framing import Unreadable, read_text
from retinue.errors import ConfigError

MAX_DEPTH = 30
_HASH = re.compile(r" +#\S")
_MEND = " Indent with spaces, and put text that holds punctuation in straight quotes."
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(?:0|[1-9]\d{0,17})",
    "float": r"-?(?:0|[1-9]\d*)\.\d+(?:[eE][-+]\d+)?",
}


class Decimal(float):
    """A float that keeps its spelling, so that `24.90` is itself where text is meant."""

    text: str

    def __str__(self) -> str:
        return self.text


def _decimal(_: yaml.SafeLoader, node: yaml.ScalarNode) -> Decimal:
    number = Decimal(node.value)
    number.text = node.value
    return number


def as_written(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def plain(value: Any) -> Any:
    """Convert a value to plain JSON data."""
    return json.loads(json.dumps(value))


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses aliases, tags, repeated keys and deep nesting."""

    yaml_implicit_resolvers: dict[Any, Any] = {}
    buffer: str
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise self._refusal("An alias cannot be used; put what is shared under `defaults`")
        if self.peek_event().tag:  # type: ignore[no-untyped-call]
            raise self._refusal("Put text that starts with ! in quotes")
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise self._refusal(f"Values may nest {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        is_bare = isinstance(node, yaml.ScalarNode) and node.value and not node.style
        if node and is_bare and _HASH.match(self.buffer, node.end_mark.index):
            raise self._refusal("Put text with # in quotes, or a space after a comment's #", node)
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            if not isinstance(key.value, str):
                raise self._refusal("A key must be text; put text with braces in quotes", key)
            if key.value in mapping:
                raise self._refusal(f"`{key.value}` is given twice; keep one", key)
            mapping[key.value] = self.construct_object(value, deep=True)
        return mapping

    def _refusal(self, problem: str, node: Any = None) -> yaml.YAMLError:
        mark = (node or self.peek_event()).start_mark  # type: ignore[no-untyped-call]
        return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


_Loader.add_constructor("tag:yaml.org,2002:float", _decimal)
for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: str) -> Any:
    problems: list[Problem] = []
    try:
        text = read_text(path, problems)
        if problems:
            raise Unreadable(problems[0].line, "It is not UTF-8.", problems[0].mend)
        return yaml.load(text.replace("\xa0", " "), _Loader)  # As pasted from a web page.
    except Unreadable as failure:
        raise ConfigError(f"{path}:{failure.problem.line}: {failure.problem}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        mend = "" if type(error) is yaml.MarkedYAMLError else _MEND
        raise ConfigError(f"{path}:{line}: {error.problem}.{mend}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{path}: {error}".partition("\n")[0] + f".{_MEND}") from None
