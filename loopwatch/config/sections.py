"""Reads YAML in which a section may come again, so that a suggested setting can be added at the file's end."""

from typing import Any

import yaml

from loopwatch_alerts.config.judging_settings import JudgingSettings

REPEATABLE = tuple(JudgingSettings.model_fields)  # a second `users` or `channels` is more likely a mistake


class SettingsLoader(yaml.SafeLoader):
    """YAML itself would silently drop all but the last of a repeated key."""

    def construct_document(self, node: yaml.Node) -> Any:
        self._root, self._may_repeat = node, False
        self.deep_construct = True  # a section must be complete before another is added to it
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Reads all keys as strings, so that a tool named `on` doesn't become True."""
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node, deep)  # which refuses it
        own: dict[str, Any] = {}
        others = []  # merges with `<<`, and keys that aren't text
        for key, value_node in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith("merge"):
                others.append((key, value_node))
                continue
            if node is self._root:
                self._may_repeat = key.value in REPEATABLE
            value = self.construct_object(value_node, deep=True)
            if key.value in own and not (self._may_repeat and _can_add_up(own[key.value], value, key.value)):
                problem = f"the key '{key.value}' is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            own[key.value] = _added(own.get(key.value), value, key.value)
        merged = {
            key: value
            for merge, sources in others
            for source in reversed(self._merge_sources(merge, sources))
            for key, value in source.items()
        }
        return merged | own

    def _merge_sources(self, key: yaml.Node, node: yaml.Node) -> list[dict[Any, Any]]:
        value = self.construct_object(node, deep=True)
        sources = value if isinstance(value, list) else [value]
        if not key.tag.endswith("merge") or not all(isinstance(source, dict) for source in sources):
            raise yaml.MarkedYAMLError(
                problem="expected a plain key, or a mapping after <<", problem_mark=key.start_mark
            )
        return sources


def _can_add_up(earlier: Any, later: Any, key: str) -> bool:
    """Two values side by side contradict each other. Two sections don't."""
    is_section = any(isinstance(each, dict) or each is None for each in (earlier, later)) or key == "custom_rules"
    return is_section or earlier == later


def _added(earlier: Any, later: Any, key: str) -> Any:
    """Where both give one setting, the later wins."""
    if later is None or later is earlier:
        return earlier
    if key == "custom_rules" and isinstance(earlier, list) and isinstance(later, list):
        return _added_rules(earlier, later)
    # A rule's `true` or `false` is short for its `enabled`.
    first, second = ({"enabled": each} if isinstance(each, bool) else each for each in (earlier, later))
    if (
        isinstance(first, dict)
        and isinstance(second, dict)
        and not (isinstance(earlier, bool) and isinstance(later, bool))
    ):
        return first | {name: _added(first.get(name), value, name) for name, value in second.items()}
    return later


def _added_rules(earlier: list[Any], later: list[Any]) -> list[Any]:
    """A rule with the name of an earlier one changes that one."""
    rules, places = list(earlier), {_name(rule): index for index, rule in enumerate(earlier) if _name(rule)}
    for rule in later:
        if (index := places.pop(_name(rule), None)) is None:
            rules.append(rule)
        else:
            rules[index] = _added(rules[index], rule, "")
    return rules


def _name(rule: Any) -> str:
    return str(rule.get("name", "")) if isinstance(rule, dict) else ""
