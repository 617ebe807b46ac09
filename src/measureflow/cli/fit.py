from pathlib import Path
from typing import Annotated

import typer

from measureflow.cli import tables
from measureflow.cli.terminal import notice, progress_bar


def command(
    table: tables.Table,
    task: tables.Task,
    target: tables.Target,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The model file to write.")],
    seed: tables.Seed = 0,
    ignore: tables.Ignore = None,
    category: tables.Category = None,
    decimal: tables.Decimal = None,
    date_order: tables.DateOrder = None,
    encoding: tables.Encoding = "utf-8",
    max_steps: tables.MaxSteps = None,
    overwrite: tables.Overwrite = False,
) -> None:
    """Pretrain on a table of tasks. Its other columns are the inputs."""
    tables.check_output(out, overwrite, [table])
    from measureflow.fewshot.tables import read_tasks

    tasks = read_tasks(
        table,
        task=task,
        target=target,
        ignore=ignore or (),
        categories=category or (),
        decimal=tables.value_of(decimal),
        date_order=tables.value_of(date_order),
        encoding=encoding,
    )
    notice(tables.describe(*tasks))
    from measureflow.fewshot import FewShotRegressor

    model = FewShotRegressor(max_steps=max_steps, random_state=seed)
    with progress_bar() as update:
        model.fit(*tasks, progress=update)
    model.save(out)
    print(f"Wrote {out}")
