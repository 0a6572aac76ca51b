"""Adds to a YAML file's text, and leaves its comments and layout as they are."""

import io
import json
import textwrap

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode


def find(text: str, *keys: str) -> Node | None:
    """The node under these keys, if there is one."""
    node: Node | None = YAML(typ="safe").compose(text)
    for key in keys:
        pairs = node.value if isinstance(node, MappingNode) else ()
        node = next((value for name, value in pairs if name.value == key), None)
    return node


def with_entry(text: str, section: str, entry: str) -> str:
    """The text with a block of YAML as the last entry of a top-level section."""
    root, node = find(text), find(text, section)
    if any(isinstance(it, MappingNode) and it.flow_style for it in (root, node)):
        return with_entry(_in_block_style(text, section), section, entry)
    lines, entry = text.rstrip("\n").split("\n"), textwrap.dedent(entry).rstrip("\n")
    if not root or not node:
        return "\n".join([*lines, "", f"{section}:", textwrap.indent(entry, "  "), ""])
    starts = [key.start_mark.line for key, _ in root.value]
    first = starts[[key.value for key, _ in root.value].index(section)]
    end = next((line for line in starts if line > first), len(lines))
    while not lines[end - 1].strip() or lines[end - 1].startswith("#"):  # these introduce what follows
        end -= 1
    indent = " " * (node.value[0][0].start_mark.column if isinstance(node, MappingNode) else 2)
    gap = [""] * isinstance(node, MappingNode)
    return "\n".join([*lines[:end], *gap, textwrap.indent(entry, indent), *lines[end:], ""])


def with_item(text: str, sequence: SequenceNode, item: str) -> str:
    """The text with one more item in a list of plain values that is not empty."""
    last = sequence.value[-1].end_mark.index
    if sequence.flow_style:
        return f"{text[:last]}, {json.dumps(item)}{text[last:]}"
    rest_of_line, _, following = text[last:].partition("\n")
    return f"{text[:last]}{rest_of_line}\n{' ' * sequence.start_mark.column}- {json.dumps(item)}\n{following}"


def _in_block_style(text: str, section: str) -> str:
    yaml, written = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 10_000
    document = yaml.load(text)
    document.fa.set_block_style()
    if document.get(section):
        document[section].fa.set_block_style()
    elif section in document:
        document[section] = None
    if not document:
        return ""
    yaml.dump(document, written)
    return written.getvalue()
