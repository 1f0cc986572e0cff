"""What `mpibench sweep --predict` said, kept so that the large run can be set beside it later."""

import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import msgspec

from mpibench.base.user_files import read_text
from mpibench.errors import BadInput

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**53)]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class StoredPrediction(msgspec.Struct, frozen=True):
    SUFFIX: ClassVar[str] = ".predicted.json"

    format_version: Literal[1]
    made: str
    config: dict[str, str]  # everything else that affects speed
    ranks: _Count
    nodes: _Count
    batch_size: _Count  # per rank
    step_seconds: _Seconds
    step_seconds_low: _Seconds
    step_seconds_high: _Seconds

    def encode(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=2)


def read_prediction(path: Path) -> StoredPrediction:
    try:
        return msgspec.convert(json.loads(read_text(path)), StoredPrediction)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise BadInput(f"{path} is damaged, or is from a later version: {error}.") from None
