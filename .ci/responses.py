"""Checks the `batch` example's output, on stdin, against the types of OpenAI's own client."""

import json
import sys

from openai.types import Completion
from openai.types.chat import ChatCompletion

results = [json.loads(line) for line in sys.stdin]
assert results, "there are no responses"
for result in results:
    assert "error" not in result, result
    shape = ChatCompletion if result["object"] == "chat.completion" else Completion
    shape.model_validate(result, strict=True)
print(len(results), "responses are valid")
