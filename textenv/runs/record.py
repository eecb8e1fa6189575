"""What a run notes in each checkpoint about its settings and files, and how a later start differs from that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from textenv import migrations
from textenv.config.keys import redact
from textenv.runs import references
from textenv.runs.config import Config, with_defaults
from textenv.runs.references import Setting

# An agent's checkpoint has its own copy of these.
_COPIED = ("model", "agent.critic.model")


@dataclass
class Record:
    """A run's config, the digests of its files, and in `changes` what was edited while it was under way."""

    config: Config
    folder: str | None
    digests: dict[str, str]
    changes: list[str] = field(default_factory=list)
    format: int = migrations.CONFIG_FORMAT

    @classmethod
    def of(cls, config: Config, folder: Path) -> "Record":
        return cls(cls.plain(config), str(folder.resolve()), references.digests_of(config))

    @staticmethod
    def plain(config: Config) -> Config:
        """Returns a config as a checkpoint holds it: as JSON values, with no keys and no `command`."""
        settings = {name: value for name, value in config.items() if name != "command"}
        return redact(json.loads(json.dumps(settings, default=str)))

    @classmethod
    def stored(cls, values: Mapping[str, Any], folder: Path) -> "Record":
        """Reads a stored record, with its paths where they are now that the run is in `folder`."""
        config = migrations.upgrade_config(values["config"], values.get("format", 1))
        config = references.relocated(config, values["folder"], folder)
        return cls(cls.plain(config), str(folder.resolve()), values["digests"], values["changes"])


@dataclass
class Differences:
    """Lists of phrases. Other `settings` make another run, other `inputs` need consent, and `notes` are reported."""

    settings: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def differences(old: Record, new: Record, changeable: Sequence[str] = ()) -> Differences:
    """Compares two records, apart from the `changeable` settings. A new path to the same contents is no change."""
    found = Differences()
    before, after = references.settings_in(old.config), references.settings_in(new.config)
    for name in before | after:
        if any(f"{name}.".startswith(f"{each}.") for each in (*changeable, *references.OUTPUTS)):
            continue
        was, now = before.get(name, Setting(name)), after.get(name, Setting(name))
        has_digests = name in old.digests and name in new.digests
        if has_digests and old.digests[name] == new.digests[name] and was.symbol == now.symbol:
            continue
        has_moved = (
            has_digests and now.symbol and was.symbol == now.symbol and was.file and not was.file.exists()
        )
        if was.value != now.value and now.is_data:
            found.inputs.append(
                f"a different data set: {name} was {was.value!r:.200}, and is {now.value!r:.200}"
            )
        elif was.value != now.value and not has_moved:
            found.settings.append(f"{name}={was.value!r}, not {now.value!r}")
        elif has_digests and (now.symbol or now.is_command):
            found.notes.append(f"The code in {now.file} has changed")
        elif has_digests and name in _COPIED and "algo" in new.config:
            found.notes.append(f"The starting model in {now.file} has changed")
        elif has_digests:
            found.inputs.append(f"a different {'data set' if now.is_data else name}: {now.file} has changed")
    found.notes = list(dict.fromkeys(found.notes))
    return found


def differences_since(
    stored: Mapping[str, Any], config: Config, folder: Path, changeable: Sequence[str] = ()
) -> tuple[Record, Differences]:
    """Returns the record that the run in `folder` has stored, and how `config` and its files differ from that."""
    old = Record.stored(stored, folder)
    old.config = Record.plain(with_defaults(old.config))
    return old, differences(old, Record.of(config, folder), changeable)
