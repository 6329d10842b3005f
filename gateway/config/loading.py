"""Reads the settings: a TOML file, then the environment, then flags, each overriding the last."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from gateway.config.section import unknown_setting
from gateway.config.settings import Settings
from gateway.errors import ConfigError

DEFAULT_CONFIG = Path("tickgate.toml")


def default_config() -> Path | None:
    """The settings file that a command falls back on, if the working folder has one."""
    return DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else None


def load_settings(path: Path | None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Reads `path`, if given. `overrides` is shaped like the file; its None values are ignored."""
    given = _merged(_merged(_read_file(path) if path else {}, _read_environment()), overrides or {})
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the better clue.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise ConfigError(f"{path or 'settings'}: {_describe(first)}") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read the settings file {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}") from None
    given.setdefault("state_dir", "state")
    feed, lake = given.get("feed"), given.get("lake")
    paths = [
        (given, "state_dir"),
        (lake, "uri"),
        *((feed, key) for key in ("log_dir", "tls_ca", "tls_cert", "tls_key")),
    ]
    for section, key in paths:
        if isinstance(section, dict) and key in section:
            section[key] = _beside(path, section[key])
    return given


def _beside(settings_file: Path, given: object) -> object:
    """A path, or a list of them, as seen from the file's folder."""
    if isinstance(given, list):
        return [_beside(settings_file, each) for each in given]
    if not isinstance(given, str) or "://" in given:
        return given
    return str(settings_file.absolute().parent / Path(os.path.expandvars(given)).expanduser())


def _read_environment() -> dict[str, Any]:
    if not any(name.upper().startswith("TICKGATE_") for name in os.environ):
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError  # slow to load

    class _Environment(BaseSettings, Settings):  # type: ignore[misc]
        """Lends our fields to pydantic-settings, which knows which variables hold JSON."""

    try:
        return EnvSettingsSource(_Environment, env_prefix="TICKGATE_", env_nested_delimiter="__")()
    except SettingsError as error:
        raise ConfigError(f'{error}: write a list as JSON, such as ["trade"]') from None


def _merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    spellings = {key.lower(): key for key in base}  # the environment's names lose their letter case
    for given_key, value in overrides.items():
        key = given_key if given_key in base else spellings.get(given_key, given_key)
        if isinstance(value, Mapping):
            below = merged.get(key)
            if section := _merged(below if isinstance(below, Mapping) else {}, value):
                merged[key] = section
        elif value is not None:
            merged[key] = value
    return merged


def _describe(detail: Mapping[str, Any]) -> str:
    location = [str(part) for part in detail["loc"] if part != "[key]"]
    key = ".".join(location)
    if detail["type"] == "extra_forbidden" and len(location) > 1 and location[-1] in ("state_dir", "journal_max"):
        return f"{key}: {location[-1]} belongs at the top of the file, above the first [section]"
    if detail["type"] in ("model_type", "dict_type") and location[-1] != "storage_options":
        is_named = get_origin(Settings.model_fields[location[0]].annotation) is dict
        form = f"[{location[0]}.NAME]" if is_named else f"[{location[0]}]"
        return f"{key}: write these settings as a section, under {form}"
    if detail["type"] == "extra_forbidden":
        return unknown_setting(key, _keys_under(location[0] if len(location) > 1 else None))
    if detail["type"] == "missing":
        return f"{key} is missing; add it"
    message: str = detail["msg"].removeprefix("Value error, ").removeprefix(key + ": ")
    return f"{key}: {message}" if key else message


def _keys_under(section: str | None) -> list[str]:
    model = next(_models_in(Settings.model_fields[section].annotation)) if section else Settings
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            yield candidate
