import asyncio
import json
import re

from serving.errors import ContextLengthExceeded
from serving.types.generation import Delta, FinishEvent, Usage
from tests.api.support import ScriptedBackend

PEOPLE = {"type": "array", "items": {"type": "string", "x-verbatim": True}, "minItems": 1, "uniqueItems": True}
CONTRACT = {
    "type": "object",
    "properties": {"people": PEOPLE, "fee": {"type": "integer"}},
    "required": ["people", "fee"],
}
FILLER = "Nothing in this clause limits the liability of either party. " * 12 + "\n\n"


class ContractBackend(ScriptedBackend):
    """Extracts each `Dr Name` and `fee is N` from up to `context_length` characters.

    It classifies `Who` as not a person, and a text with no fee as not a contract.
    """

    def __init__(self, context_length=3000):
        super().__init__()
        self.context_length, self.max_active, self.questions = context_length, 0, []

    async def generate(self, generation):
        if generation.contract.schema is None:
            self.questions.append(classifier_prompt := generation.messages[-1].content)
            is_positive = (
                "fee is" in classifier_prompt if "Text:" in classifier_prompt else '"Who"' not in classifier_prompt
            )
            yield Delta(f"It is a thing.\n{'Yes' if is_positive else 'No'}")
            yield FinishEvent("stop", Usage(10, 1), self.name)
            return
        if len(text := generation.input_text) > self.context_length:
            raise ContextLengthExceeded("The prompt is too long.")
        self.requests.append(generation)
        self.active += 1
        self.max_active = max(self.max_active, self.active)
        await asyncio.sleep(0.005)
        self.active -= 1
        fee = re.search(r"fee is (\d+)", text)
        people = list(dict.fromkeys(re.findall(r"Dr (\w+)", text)))
        yield Delta(json.dumps({"people": people, "fee": fee and int(fee[1])}))
        yield FinishEvent("stop", Usage(10, 1), self.name)
