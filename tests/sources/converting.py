"""Run `convert` as the command line does."""

import json
from dataclasses import dataclass

from click.testing import CliRunner

from stocktake.cli.convert import convert


@dataclass
class Converted:
    exit_code: int
    records: list
    messages: str

    def items(self, kind="package"):
        return [item for record in self.records if record["kind"] == kind for item in record["items"]]

    @property
    def agents(self):
        return {record["origin"]["agent_id"] for record in self.records}


def run(*arguments):
    result = CliRunner().invoke(convert, list(map(str, arguments)), catch_exceptions=False)
    return Converted(result.exit_code, list(map(json.loads, result.stdout_bytes.splitlines())), result.stderr)
