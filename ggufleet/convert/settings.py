"""The JSON files of a Hugging Face model's folder."""

import json
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufleet.errors import ModelError
from ggufleet.modelfile.identify import check_is_download

_MAX_COUNT = 1 << 24


@dataclass(frozen=True)
class Settings:
    """A JSON object whose getters name the file and the key in a ModelError. Null is absent."""

    path: Path
    values: dict[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= _MAX_COUNT:
            raise self.refusal(key, f"an integer from 1 to {_MAX_COUNT}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.refusal(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self.refusal(key, "true or false")
        return value

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if type(value) is not dict:
            raise self.refusal(key, "an object")
        return Settings(self.path, value)

    def refusal(self, key: str, expected: str) -> ModelError:
        found = "missing" if self.get(key) is None else reprlib.repr(self.values[key])
        return unsupported(self.path, f"{key!r} is {found}, and must be {expected}")


def unsupported(path: Path, cause: str) -> ModelError:
    return ModelError(f"cannot convert {path}: {cause}; use a ready-made GGUF file of this model")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            check_is_download(path, file.read(256))
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing, and is needed to convert the model") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as that") from None


def read_json(path: Path) -> Any:
    try:
        values = json.loads(read_text(path))
        json.dumps(values, ensure_ascii=False).encode()  # fails on half a surrogate pair
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON ({error}); download it again") from None
    return values


def read_settings(path: Path, *, optional: bool = False) -> Settings:
    if optional and not path.exists():
        return Settings(path, {})
    values = read_json(path)
    if type(values) is not dict:
        raise ModelError(f"{path} does not hold a JSON object; download it again")
    return Settings(path, values)
