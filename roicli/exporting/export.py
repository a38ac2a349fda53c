"""`roicli.export`."""

from pathlib import Path

from roicli.exporting.graph import export_onnx
from roicli.files import Protected, check_output_file, locked, replacing
from roicli.model.storage import Place, load_weights, weights_file
from roicli.reporting import note
from roicli.running.model import warn_if_untrained_mode


def export(
    output: Place,
    *,
    weights: Place | None = None,
    backbone: Place | None = None,
    pool: str | None = None,
) -> Path:
    """Writes the second stage as ONNX. Keywords are the options of `roicli export`."""
    output = Path(output)
    check_output_file(output)
    Protected([weights_file(weights), backbone]).check(output)
    with locked(output):
        model = load_weights(weights, backbone)
        model.spec.require_trained()
        mode = pool or model.spec.pooling.mode
        graph = export_onnx(model, mode)
        warn_if_untrained_mode(model.spec, mode)
        with replacing(output) as temporary:
            temporary.write_bytes(graph)
    note(f"wrote {output}")
    return output
