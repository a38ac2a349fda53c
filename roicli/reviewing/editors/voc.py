"""Correcting a VOC file. A DOM keeps the comments, the spacing and the elements of other tools."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from xml.dom import minidom

from roicli.reading.boxes.text import as_number
from roicli.reading.examples import Dataset
from roicli.reviewing.corrections import Corrections
from roicli.reviewing.editors import warn_not_moved
from roicli.writing.labels import voc_corners

Node = Any  # minidom's own types do not say which nodes have children


def corrected(path: Path, changes: list[Corrections], dataset: Dataset) -> bytes:
    (own,), content = changes, path.read_bytes().lstrip()
    document: Node = minidom.parseString(content)
    root, size = document.documentElement, (own.example.width, own.example.height)
    boxes = [box for owner in _within(root, "object") for box in _children(owner, "bndbox")]
    for row, number in own.relabelled.items():
        _set(_own_object(boxes[row]), {"name": dataset.classes[number]})
    for row, box in own.moved.items():
        if _is_rotated(boxes[row].parentNode):
            warn_not_moved(path, f"row {row}", "rotated")
        else:
            _set(boxes[row], voc_corners(box, *size))
    for row in own.removed:
        _remove(_own_object(boxes[row]))
    for box, number in own.added.items():
        _set(owner := _append(root, "object"), {"name": dataset.classes[number]})
        _set(owner, {"pose": "Unspecified", "truncated": 0, "difficult": 0})
        _set(_append(owner, "bndbox"), voc_corners(box, *size))
    return _written_like(content, document)


def _named(nodes: Iterable[Node], tag: str) -> list[Node]:
    """In any letter case and namespace, as the reader takes them."""
    return [node for node in nodes if (node.localName or "").lower() == tag]


def _children(parent: Node, tag: str) -> list[Node]:
    return _named(parent.childNodes, tag)


def _within(parent: Node, tag: str) -> list[Node]:
    return _named(parent.getElementsByTagName("*"), tag)


def _text(parent: Node, tag: str) -> str:
    nodes = (node for child in _children(parent, tag) for node in child.childNodes)
    return "".join(node.nodeValue or "" for node in nodes).strip()


def _is_rotated(owner: Node) -> bool:
    return any(
        _text(attribute, "name") == "rotation" and as_number(_text(attribute, "value"))
        for attribute in _within(owner, "attribute")
    )


def _own_object(box: Node) -> Node:
    """Where an object has several boxes, this one moves to a copy, so that the others stay."""
    owner = box.parentNode
    if len(_children(owner, "bndbox")) == 1:
        return owner
    copy = owner.cloneNode(deep=False)
    for child in list(owner.childNodes):
        if child is box or not (_named([child], "bndbox") or _named([child], "object")):
            copy.appendChild(box if child is box else child.cloneNode(deep=True))
    return owner.parentNode.insertBefore(copy, owner.nextSibling)


def _remove(owner: Node) -> None:
    for inner in _children(owner, "object"):
        owner.parentNode.insertBefore(inner, owner)
    if _space(owner.previousSibling):
        owner.parentNode.removeChild(owner.previousSibling)
    owner.parentNode.removeChild(owner)


def _set(parent: Node, values: Mapping[str, object]) -> None:
    for tag, value in values.items():
        child = next(iter(_children(parent, tag)), None) or _append(parent, tag)
        child.childNodes[:] = []
        child.appendChild(parent.ownerDocument.createTextNode(str(value)))


def _append(parent: Node, tag: str) -> Node:
    """A new last element, on a line of its own if the file is laid out so."""
    document = parent.ownerDocument
    outer = _space(parent.previousSibling) or "\n" * (parent is document.documentElement)
    if step := _space(document.documentElement.firstChild).rpartition("\n")[2]:
        if not _space(parent.lastChild):
            parent.appendChild(document.createTextNode(outer))
        parent.insertBefore(document.createTextNode(outer + step), parent.lastChild)
    return parent.insertBefore(document.createElement(tag), parent.lastChild if step else None)


def _space(node: Node) -> str:
    """The node's text, if it is only white space."""
    is_space = node is not None and node.nodeType == node.TEXT_NODE and node.data.isspace()
    return str(node.data) if is_space else ""


def _written_like(content: bytes, document: Node) -> bytes:
    """With the original's declaration, encoding and line ends, which the DOM does not keep."""
    has_mark = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    encoding = "utf-16" if has_mark else document.encoding or "utf-8"
    original = content.decode(encoding)
    start = re.match(r"\ufeff?(<\?xml\s.*?\?>\s*)?", original, re.DOTALL)
    body = "\n".join(node.toxml() for node in document.childNodes)
    body = body.replace("\n", "\r\n") if "\r\n" in original else body
    text = (start[0] if start else "") + body + original[len(original.rstrip()) :]
    return text.encode(encoding, "xmlcharrefreplace")
