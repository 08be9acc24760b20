"""`makelm fit`: a scaling law for runs that were made anywhere."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from makelm.arguments import Commands
from makelm.errors import UserError

_COLUMNS = ("parameters", "tokens", "loss")


def register(commands: Commands) -> None:
    about = "fit loss = E + A / parameters^alpha + B / tokens^beta, and print it as JSON"
    parser = commands.add_parser("fit", help=about, description=about)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a CSV with parameters, tokens and loss")
    add("--where", metavar="COLUMN=VALUE", help="take only the rows that have this value")
    add(
        "--predict", nargs=2, type=float, action="append", default=[],
        metavar=("PARAMETERS", "TOKENS"), help="also predict the loss of such a run",
    )  # fmt: skip
    add("--flops", type=float, action="append", default=[], help="also split this budget, as 6ND")
    parser.set_defaults(handle=fit)


def fit(arguments: argparse.Namespace) -> None:
    from makelm.config.schema import Scaling
    from makelm.results.ladders import Arm, Point
    from makelm.results.laws import interval
    from makelm.results.scaling import predictions

    runs = _read(arguments.file, arguments.where)
    points = sorted(
        (Point(n, d, 6 * n * d, loss, {}) for n, d, loss in runs), key=lambda p: p.flops
    )
    arm = Arm({}, "", points)
    if not (points and arm.has_two_terms and arm.law):
        raise UserError(
            f"{arguments.file}: its {len(points)} runs are too few, or too much alike. Give at "
            "least 7, with 3 sizes and 3 token counts that don't rise in step."
        )
    if not all(
        0 < one < math.inf for given in (*arguments.predict, arguments.flops) for one in given
    ):
        raise UserError("--predict and --flops take numbers above zero.")
    sizes = [dict(zip(_COLUMNS, size, strict=False)) for size in arguments.predict]
    asked = Scaling.model_validate({"entry": "", "predict": sizes, "flops": arguments.flops})
    found = {name: interval(values) for name, values in arm.law.coefficients.items()}
    printed: dict[str, Any] = {name: value for name, (value, *_) in found.items()}
    printed["intervals"] = {name: ends for name, (_, *ends) in found.items()}
    printed |= {
        "runs": len(points),
        "left_out": {"loss": points[-1].loss, "predicted": arm.left_out},
    }
    printed["predictions"] = [
        {
            "flops": one.flops, "parameters": one.parameters[0], "tokens": one.tokens[0],
            "loss": one.loss[0], "loss_interval": one.loss[1:], "best_split": one.is_best_split,
            "remark": one.remark,
        }
        for one in predictions(arm, asked)
    ]  # fmt: skip
    print(json.dumps(printed, indent=2))


def _read(path: Path, where: str | None) -> list[list[float]]:
    from makelm.data.labelled.numbers import as_number
    from makelm.data.labelled.records import read_named_rows

    column, _, wanted = (where or "").partition("=")
    runs = {}
    for place, row in read_named_rows(path, [*_COLUMNS, *filter(None, [column])]).items():
        if not column or str(row[column]).strip() == wanted:
            runs[place] = [as_number(str(row[name])) or 0.0 for name in _COLUMNS]
            for name, value in zip(_COLUMNS, runs[place], strict=True):
                if not 0 < value < math.inf:
                    raise UserError(f"{place}: {name} is '{row[name]}'. Write a number above zero.")
    totals = [sum(values) for values in zip(*runs.values(), strict=True)]
    for place, run in runs.items():
        pairs = zip(run, totals, strict=True)
        if len(runs) > 2 and all(
            math.isclose(2 * own, total, rel_tol=0.01) for own, total in pairs
        ):
            raise UserError(f"{place}: it is the sum of the other rows, not a run. Remove it.")
    return list(runs.values())
