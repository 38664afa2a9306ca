"""Reads the JSON files that a user names."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


class InputError(Exception):
    """A command cannot work with what it was given. The message is one line for the user."""


def json_object(path: Path) -> dict[str, Any]:
    """Parse the file from its bytes, so that a byte-order mark and UTF-16, which Windows tools write, do no harm."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content
