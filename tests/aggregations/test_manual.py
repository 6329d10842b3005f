"""docs/bars.md says what the code does."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from aggregations import BarSpec
from aggregations.spec import USUAL_NAMES

MANUAL = (Path(__file__).parents[2] / "docs/bars.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text[:13])
def test_examples_run_and_their_assertions_hold(example):
    assert "\nassert " in example
    exec(example, {})


def test_every_setting_and_usual_name_is_described():
    assert [field.name for field in fields(BarSpec) if f"`{field.name}`" not in MANUAL] == []
    for role, names in USUAL_NAMES.items():
        assert f"| `{role}` | {', '.join(f'`{name}`' for name in names)} |" in MANUAL
