"""`roicli info`: what a weights file holds, and how it would run here."""

from dataclasses import asdict
from typing import Any

from roicli.files import Place
from roicli.model.backbones import backbone_of
from roicli.model.storage import load_weights, read_header, weights_file
from roicli.speed.hardware import choose_device, choose_precision


def describe(
    weights: Place | None, backbone: Place | None, device: str, precision: str
) -> dict[str, Any]:
    model, chosen = load_weights(weights, backbone), choose_device(device)
    kind, spec = backbone_of(model.spec), asdict(model.spec)
    del spec["backbone"]
    home = f"with layers from {kind.hub_file.repository}" if model.borrowed else "in this file"
    return {
        "file": str(weights_file(weights)),
        "format_version": read_header(weights_file(weights), "weights")["format_version"],
        "device": str(chosen),
        "precision": choose_precision(precision, chosen, model),
        "backbone": f"{kind.title}, {home}",
        "stride": kind.stride,
        "tunable": list(kind.tunable),
        **spec,
        "layers": {
            name: [list(factor.weight.shape) for factor in layer]
            for name, layer in model.layers.items()
        },
    }


def as_lines(facts: dict[str, Any]) -> list[str]:
    """The facts for reading, without the long lists."""
    facts = dict(facts)
    facts["factorised"] = [name for name, layer in facts.pop("layers").items() if len(layer) > 1]
    if facts["rpn"]:
        facts["rpn"] = facts["rpn"] | {"anchors": len(facts["rpn"]["anchors"])}
    steps = [(step.pop("step", "step"), step) for step in map(dict, facts.pop("history"))]
    return [
        f"{name.replace('_', ' '):<15}{_plain(value)}" for name, value in (*facts.items(), *steps)
    ]


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name.replace('_', ' ')} {_plain(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_plain, value)) or "none"
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return str(value)
