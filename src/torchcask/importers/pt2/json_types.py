"""Names for the parts of a `.pt2`'s JSON, which is read without a schema."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Json: TypeAlias = Any  # any value from `json.loads`
JsonObject: TypeAlias = Mapping[str, Json]
