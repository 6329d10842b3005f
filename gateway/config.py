"""The settings: a TOML file, then the environment, then flags, each overriding the last."""

import dataclasses
import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

from aggregations.durations import parse_duration_ns
from aggregations.spec import BarSpec, check_zone
from gateway.errors import ConfigError, UsageError
from gateway.naming import DEFAULT_TABLE, default_table

DEFAULT_CONFIG = Path("tickgate.toml")
UNIX_PREFIX = "unix:"
_TABLE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.]*")


def split_address(address: str) -> tuple[str, int]:
    """`host:port` as its parts. An IPv6 host is written in brackets, and q's leading colon is allowed."""
    host, _, port = address.rpartition(":")
    host = host.removeprefix(":") if host.count(":") == 1 or host == ":" else host
    if ":" not in address or not port.isdecimal() or int(port) > 65535 or (":" in host and "[" not in host):
        raise ValueError("must be HOST:PORT, such as localhost:5010")  # not echoed: it may hold a password
    return host.strip("[]") or "localhost", int(port)


def is_table_name(name: str) -> bool:
    """Whether q could name a table so. A table's name becomes a folder, and ours start with an underscore."""
    return bool(_TABLE_NAME.fullmatch(name))


def _table_name(name: str) -> str:
    if not is_table_name(name):
        raise ValueError(f"{name!r} is no table name: start with a letter, then use letters, digits, _ and .")
    return name


def _address(address: str) -> str:
    split_address(address)
    return address


def _feed_address(address: str) -> str:
    return address if address.startswith(UNIX_PREFIX) else _address(address)


def _timezone(name: str) -> str:
    return check_zone("feed.timezone", name).key


def check_stream_name(name: str) -> str:
    """`{table}` may still stand for a table's name."""
    if not re.fullmatch(r"[a-zA-Z0-9_.-]{1,128}", name.replace("{table}", "t")):
        raise ValueError(f"{name!r} is no stream name; use up to 128 letters, digits, _ . - and {{table}}")
    return name


def _seconds(text: object) -> float:
    if not isinstance(text, str):
        raise ValueError('must be a duration with its unit, such as "5s" or "100ms"')
    return parse_duration_ns(text) / 1e9


TableName = Annotated[str, AfterValidator(_table_name)]
Seconds = Annotated[float, BeforeValidator(_seconds)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class FeedSettings(_Section):
    address: Annotated[str, AfterValidator(_feed_address)] | None = None
    user: str = ""
    password: SecretStr = SecretStr("")
    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    timezone: Annotated[str, AfterValidator(_timezone)] | None = None
    tables: list[TableName] | None = Field(default=None, min_length=1)
    log_dir: Path | None = None
    allow_gaps: bool = False
    timeout_s: Seconds = Field(default=20.0, alias="timeout", gt=0)  # for a connection, a reply, or an unreadable log
    buffer_max: ByteSize = Field(default=ByteSize(256 * 10**6), ge=10**6)  # of messages read but not yet journalled

    @model_validator(mode="after")
    def _certificates_need_tls(self) -> Self:
        if not self.tls and (self.tls_ca or self.tls_cert or self.tls_key):
            raise ValueError("tls_ca, tls_cert and tls_key need tls = true")
        return self


class TableSettings(_Section):
    columns: list[str] | None = Field(default=None, min_length=1)
    symbols: list[str] | None = Field(default=None, min_length=1)


class _SinkSettings(_Section):
    tables: list[TableName] | None = Field(default=None, min_length=1)

    def takes(self, table: str) -> bool:
        return self.tables is None or table in self.tables


class LakeSettings(_SinkSettings):
    uri: str = Field(min_length=1)
    storage_options: dict[str, str] = Field(default_factory=dict, repr=False)
    commit_every_s: Seconds = Field(default=5.0, alias="commit_every", ge=0)


class KinesisSettings(_SinkSettings):
    stream: Annotated[str, AfterValidator(check_stream_name)]
    format: Literal["jsonl", "jsonl.gz", "json"] = "jsonl"
    region: str | None = None
    endpoint_url: str | None = None
    lanes: int | None = Field(default=None, gt=0)
    linger_s: Seconds = Field(default=0.1, alias="linger", ge=0)


class BarSettings(_Section):
    """`table` is the source of the ticks; None means `trade`, or the only table."""

    table: TableName | None = None
    spec: Any  # a BarSpec, which checks itself

    @model_validator(mode="before")
    @classmethod
    def _gather_spec(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or isinstance(given.get("spec"), BarSpec):
            return given
        settings = {key: value for key, value in given.items() if key != "table"}
        valid = [field.name for field in dataclasses.fields(BarSpec) if field.init]
        for key in settings.keys() - valid:
            raise ValueError(_unknown(key, ["table", *valid]))
        return {"table": given.get("table"), "spec": BarSpec(**settings)}

    def source(self, tables: Sequence[str]) -> str:
        """Which of `tables` these bars are made from."""
        return _bar_source(self.table, tables)


class HttpSettings(_Section):
    listen: Annotated[str, AfterValidator(_address)] = "127.0.0.1:9870"
    token: SecretStr | None = None


class Settings(_Section):
    state_dir: Path = Path("state")
    journal_max: ByteSize = Field(default=ByteSize(10 * 10**9), ge=10**6)
    feed: FeedSettings = FeedSettings()
    tables: dict[TableName, TableSettings] = Field(default_factory=dict)
    lake: LakeSettings | None = None
    kinesis: KinesisSettings | None = None
    bars: dict[TableName, BarSettings] = Field(default_factory=dict)
    http: HttpSettings = HttpSettings()

    def selection(self, table: str) -> TableSettings:
        return self.tables.get(table, TableSettings())


def load_settings(path: Path | None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Reads `path`, if given. `overrides` is shaped like the file; its None values are ignored."""
    given = _merged(_merged(_read_file(path) if path else {}, _read_environment()), overrides or {})
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the better clue.
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        raise ConfigError(f"{path or 'settings'}: {_describe(first)}") from None


def bars_from_flag(flag: str, tables: Sequence[str]) -> tuple[str, BarSettings]:
    """`--bars 1m` or `--bars bid:1m` as a bar table's name and settings."""
    table, _, window = flag.rpartition(":")
    source = _bar_source(table or None, tables)
    return f"{source}_{window}", BarSettings(table=source, spec=BarSpec(window=window))


def _bar_source(table: str | None, tables: Sequence[str]) -> str:
    source = table or default_table(tables) or DEFAULT_TABLE
    if source not in tables:
        raise UsageError(
            f"there is no table {source!r} to make bars from; name one of {', '.join(tables)}, as in --bars TABLE:1m"
        )
    return source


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
        if isinstance(section, dict) and isinstance(section.get(key), str) and "://" not in section[key]:
            section[key] = str(path.absolute().parent / Path(os.path.expandvars(section[key])).expanduser())
    return given


class _Environment(BaseSettings, Settings):  # type: ignore[misc]
    """Lends our fields to pydantic-settings, which knows which variables hold JSON."""


def _read_environment() -> dict[str, Any]:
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
        form = f"[{location[0]}.NAME]" if location[0] in ("bars", "tables") else f"[{location[0]}]"
        return f"{key}: write these settings as a section, under {form}"
    if detail["type"] == "extra_forbidden":
        return _unknown(key, _keys_under(location[0] if len(location) > 1 else None))
    if detail["type"] == "missing":
        return f"{key} is missing; add it"
    return f"{key}: {detail['msg'].removeprefix('Value error, ').removeprefix(key + ': ')}"


def _unknown(key: str, valid: Sequence[str]) -> str:
    hint = _nearest(key.rpartition(".")[2], valid) or f"; the valid ones are {', '.join(valid)}"
    return f"unknown setting {key}{hint}"


def _keys_under(section: str | None) -> list[str]:
    model = next(_models_in(Settings.model_fields[section].annotation)) if section else Settings
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            yield candidate


def _nearest(word: str, valid: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, valid, n=1)
    return f"; did you mean {close[0]}?" if close else ""
