"""`evaluate`'s report.json, which later evaluations and model cards read."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from nla_megatron.data.textfiles import read_lines
from nla_megatron.errors import InputError

FORMAT_VERSION = 1
REPORT, ROWS, PAGE = "report.json", "rows.parquet", "report.html"


class Figure(BaseModel):
    value: float
    low: float
    high: float
    rows: int

    def __str__(self) -> str:
        return self.to_places(2)

    def to_places(self, n: int) -> str:
        return f"{self.value:z.{n}f} ({self.low:z.{n}f} to {self.high:z.{n}f})"

    @property
    def percent(self) -> str:
        return f"{self.value:z.0%} ({self.low:z.0%} to {self.high:z.0%})"


class Finding(BaseModel):
    code: str
    sentence: str


class ModelRecord(BaseModel):
    model: str
    checksum: str
    settings: dict[str, Any] = {}


class VectorsRecord(BaseModel):
    data: str
    checksum: str
    layer: int
    rows: int
    documents: int
    outliers: int


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Report(_Versioned):
    findings: list[Finding]
    """What is wrong with the pair."""
    summary: list[str]
    """What the figures show besides."""
    figures: dict[str, Figure]
    fve_by_tokens: dict[int, Figure]
    differences: dict[str, Figure]
    """From the earlier report, if there is one."""
    left_out: list[str]
    vectors: VectorsRecord
    models: dict[str, ModelRecord]
    """By role: verbalizer, reconstructor, subject and judge, where each was used."""
    against: str | None = None

    @property
    def pair(self) -> set[str]:
        """The checksums of the models that were judged."""
        halves = (self.models.get(role) for role in ("verbalizer", "reconstructor"))
        return {model.checksum for model in halves if model}

    def check_is_about(self, name: str, checksum: str) -> None:
        if checksum not in self.pair:
            raise InputError(
                f"the report is about other weights than those of {name}. Evaluate this model, or "
                "drop --report."
            )


def read_report(folder: Path) -> Report:
    """Read the report in `evaluate`'s folder. The file itself may be named too."""
    file = folder if folder.is_file() else folder / REPORT
    if not file.exists():
        raise InputError(f"{folder} has no {REPORT}. Name the folder that evaluate wrote.")
    text = "".join(read_lines(file))
    try:
        if (version := _Versioned.model_validate_json(text).format_version) > FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade nla-megatron."
            )
        return Report.model_validate_json(text)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = " ".join([".".join(map(str, first["loc"])), first["msg"]]).strip()
        raise InputError(f"{file} is not a report of evaluate: {cause}.") from None
