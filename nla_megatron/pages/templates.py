"""Filling a page's template. Every value is escaped, so that a user's text stays text."""

import math
from importlib.resources import files
from typing import Any

import jinja2


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.tests["figure"] = is_number
    return environment.get_template(template).render(style_sheet=style_sheet(), **values)


def style_sheet() -> str:
    return _read("page.css")


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)


def _read(name: str) -> str:
    return (files(__package__) / name).read_text("utf-8")
