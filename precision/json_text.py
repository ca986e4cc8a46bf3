"""The one parser of JSON that comes from outside."""

import json
from typing import Any

# Far more than any real file has, and far less than would overflow the stack of code that walks it.
MAX_DEPTH = 100


def parse_json(text: str | bytes, what: object, **options: Any) -> Any:
    """`json.loads`, except that bad or deep text is a `ValueError` that begins with `what`."""
    too_deep = ValueError(f"{what} is nested more than {MAX_DEPTH} levels deep.")
    try:
        document = json.loads(text, **options)
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{what} is not JSON: {error}.") from None

    level: list[Any] = [[document]]
    for _ in range(MAX_DEPTH + 1):
        parts = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [x for x in parts if isinstance(x, (dict, list))]
        if not level:
            return document
    raise too_deep
