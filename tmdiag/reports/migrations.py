"""Migration of a stored report's JSON to the current schema, one version at a time."""

import copy
from collections.abc import Callable
from typing import Any


def _rename_metrics(report: dict[str, Any]) -> None:
    """Version 1 to 2: replace metric titles by the values of the `metric` option."""
    for group in filter(None, (report.get("diagnosis"), report.get("accuracy"))):
        metric = group.get("metric", "accuracy")
        group["metric"] = {"R²": "r2", "label accuracy": "accuracy"}.get(metric, metric)


MIGRATIONS: tuple[Callable[[dict[str, Any]], None], ...] = (_rename_metrics,)
"""Entry i migrates version i + 1 to i + 2 in place. Append one to remove or rename a field, a
value or a finding id. A new field with a default needs none."""
SCHEMA_VERSION = len(MIGRATIONS) + 1


def migrate_report(fields: Any) -> Any:
    """Return a migrated copy of `fields` if its `schemaVersion` is older, and else `fields`."""
    match fields:
        case {"schemaVersion": int(version)} if 1 <= version < SCHEMA_VERSION:
            fields = copy.deepcopy(fields) | {"schemaVersion": SCHEMA_VERSION}
            try:
                for migrate in MIGRATIONS[version - 1 :]:
                    migrate(fields)
            except LookupError, TypeError, AttributeError:  # a posted report is arbitrary JSON
                raise ValueError(f"is not a report of schemaVersion {version}") from None
    return fields
