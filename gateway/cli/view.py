"""`tickgate view`: the page, on a lake alone."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import HttpSettings, LakeSettings


def view(
    lake: Annotated[
        str | None, typer.Argument(help="A folder or s3:// prefix.", show_default="the settings' lake")
    ] = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve the page.")] = "127.0.0.1:9871",
    config: Annotated[
        Path | None, typer.Option(help="Settings, for the lake's storage options and the page's token.")
    ] = None,
) -> None:
    """Browse a lake's bars, dates, gaps and rejects, with no tickerplant. It writes nothing."""
    from gateway.config import default_config, load_settings

    config = config or (default_config() if lake is None else None)
    settings = load_settings(config, {"lake": {"uri": lake}, "http": {"listen": listen}})
    if settings.lake is None:
        raise UsageError("name a lake, as in: tickgate view s3://bucket/market")
    _require_tables(settings.lake)
    _serve(settings.http, settings.lake)


def _require_tables(settings: "LakeSettings") -> None:
    from gateway.inventory.lake import open_lake

    open_lake(settings.uri, settings.storage_options)


def _serve(http: "HttpSettings", lake: "LakeSettings") -> None:
    import asyncio
    import os

    from gateway.common.signals import on_stop_signal
    from gateway.web.server import serve

    async def until_stopped() -> None:
        stopped = asyncio.Event()
        on_stop_signal(asyncio.get_running_loop(), stopped.set)
        async with serve(http, lake, None) as url:
            print(f"Showing {lake.uri} at {url}\nCtrl-C stops.", flush=True)
            await stopped.wait()

    asyncio.run(until_stopped())
    os._exit(0)  # without waiting for a read of a lake that hangs
