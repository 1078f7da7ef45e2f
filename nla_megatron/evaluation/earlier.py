"""An earlier report on the same vectors, which a new one is compared with."""

from pathlib import Path

from nla_megatron.data.report_file import ROWS, read_report
from nla_megatron.errors import InputError
from nla_megatron.evaluation.held_out import HeldOut
from nla_megatron.evaluation.row_table import RowTable
from nla_megatron.weights.model_source import IN_FP8, ModelSource, open_model


class Earlier:
    def __init__(self, path: Path, held_out: HeldOut, output: Path) -> None:
        self.report = read_report(path)
        self.folder = (path.parent if path.is_file() else path).resolve()
        if self.folder == output:
            raise InputError("--output would replace the report of --against. Name another folder.")
        if self.report.vectors.checksum != held_out.checksum:
            raise InputError(
                f"{path} is about other vectors, those of {self.report.vectors.data}. Differences "
                "are taken row by row, so evaluate both pairs on the same file."
            )
        self.table = RowTable(self.folder / ROWS)
        if len(self.table) != len(held_out):
            raise InputError(f"{self.folder / ROWS} has lost or gained rows. Run evaluate again.")

    def explanations(self, rows: range) -> list[str]:
        return [record["explanation"] for record in self.table.records(rows, ["explanation"])]

    def reconstructor(self, adapter_base: str | None) -> ModelSource:
        """Raise an `InputError` if it is gone, or has been trained since."""
        record = self.report.models["reconstructor"]
        source = open_model(record.model, adapter_base, fp8=record.checksum.endswith(IN_FP8))
        if source.checksum != record.checksum:
            raise InputError(f"{record.model} has changed since that report.")
        return source
