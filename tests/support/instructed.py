"""Invented runs whose system prompt and tools can change."""

import json

from tests.support.story import Story


class Instructed(Story):
    def __init__(self, system="Help with orders.", **options):
        self.system, self.tools = system, ["search"]
        super().__init__(**options)

    def span(self, name, attributes, error=None):
        if name == "chat":
            attributes |= {
                "gen_ai.system_instructions": json.dumps([{"type": "text", "content": self.system}]),
                "gen_ai.tool.definitions": json.dumps([{"type": "function", "name": tool} for tool in self.tools]),
            }
        return super().span(name, attributes, error)

    def then(self, **changes):
        vars(self).update(changes)
        return self
