"""What a rule file is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Comment:
    """Written into the YAML, above the entry that follows it."""

    text: str


@dataclass(frozen=True)
class Record:
    name: str
    expr: str
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Alert:
    """Its texts are Go templates, with the additions of `templates.expand`."""

    name: str
    expr: str
    _: KW_ONLY
    severity: str
    summary: str
    description: str
    dashboard: str | None
    for_: str | None = None
    keep_firing_for: str | None = None
    annotations: Mapping[str, str] = field(default_factory=dict)
    has_settings: bool = True  # otherwise its links cannot be read from them


Entry = Heading | Comment | Record | Alert


@dataclass(frozen=True)
class Group:
    name: str
    interval: str
    entries: Sequence[Entry]


@dataclass(frozen=True)
class RuleFile:
    name: str
    about: str
    groups: Sequence[Group]
    advice: str = "Do not edit it: change the Python there."
