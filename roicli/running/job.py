"""A whole run of a command such as `detect`: one task on every input, into the outputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from roicli.errors import UsageError
from roicli.files import Protected, portable_path
from roicli.reading.sources import Sources
from roicli.reporting import warn
from roicli.running.model import LoadedModel, file_digest
from roicli.running.outputs import Outputs
from roicli.running.run import Engine, Run, Tally
from roicli.running.side_files import SideFiles
from roicli.running.tasks import Task
from roicli.writing.directories import PictureDirectory, ResultDirectory
from roicli.writing.formats import RunFacts
from roicli.writing.journal import Journal, Render
from roicli.writing.ownership import NotOursError

Stream = Callable[[Iterable[bytes]], None]


def run_job(
    task: Task,
    sources: Sources,
    model: LoadedModel,
    outputs: Outputs,
    jobs: int | None,
    stream: Stream,
) -> Tally:
    """`stream` takes the results, piece by piece, if the outputs have no path."""
    render = _render(sources, model, outputs)
    protected = _protected(sources, model, outputs)
    with outputs.locked():
        files = _side_files(sources, model, outputs, protected) if protected else SideFiles()
        journal = _journal(task, sources, model, outputs, render)
        if files.results and not (journal and journal.done):
            files.check_ahead(sources, outputs.shard)
            files.results.clear_staged()
        with _engine(task, model, 1 if sources.image_count == 1 else jobs) as engine:
            run = Run(sources, engine, files, protected, outputs.shard)
            try:
                if journal:
                    _to_journal(run, journal, files)
                else:
                    _to_stream(run, files, outputs, render, stream)
            except BaseException as reason:
                files.abandon(reason)
                raise
    return run.tally


def _render(sources: Sources, model: LoadedModel, outputs: Outputs) -> Render | None:
    if outputs.format.document is None:
        return None
    detector = model.detector
    classes, ids = (
        detector.classes[1:],
        () if detector.prompt else tuple(detector.spec.category_ids),
    )
    facts = RunFacts(classes, ids, sources, outputs.coco_ids, outputs.class_map, outputs.file)
    return outputs.format.document(facts)


def _protected(sources: Sources, model: LoadedModel, outputs: Outputs) -> Protected | None:
    """The files that the run reads, or None if it writes no file."""
    if not (outputs.journal or outputs.draw or outputs.crops):
        return None
    protected = Protected([*model.files, sources.proposals, outputs.coco_ids, "/dev/stdin"])
    protected.add_all(path for path, _ in sources.listed)
    if outputs.file:
        protected.watch(outputs.file)
    return protected


def _side_files(
    sources: Sources, model: LoadedModel, outputs: Outputs, protected: Protected
) -> SideFiles:
    results, form = None, outputs.format
    if outputs.directory:
        results = ResultDirectory(outputs.directory, form.suffix, protected, outputs.shard[0])
        if form.class_list:
            inputs = (relative for _, relative in sources.listed)
            results.list_classes(form.class_list, model.detector.classes[1:], inputs)
    drawings, crops = (
        PictureDirectory(root, protected, sources.directories) if root else None
        for root in (outputs.draw, outputs.crops)
    )
    return SideFiles(results, drawings, crops)


def _journal(
    task: Task, sources: Sources, model: LoadedModel, outputs: Outputs, render: Render | None
) -> Journal | None:
    if outputs.journal is None:
        return None
    proposals = sources.proposals
    settings: dict[str, Any] = {
        "format": outputs.format.name,
        "proposals": proposals
        and (file_digest(proposals) if proposals.is_file() else proposals.resolve()),
        "box format": sources.box_format,
        # A finished document is made again, which must not lose images.
        "sources": render and sources.digest,
        "every": sources.every,
        "shard": outputs.shard,
        **model.settings(),
        **task.settings(),
    }
    if outputs.directory:  # from another directory, other images would take the same names
        settings["source directory"] = portable_path(sources.root, outputs.directory)
    journal = Journal(outputs.journal, render, settings, outputs.resume)
    if outputs.resume and journal.is_finished and sources.streamed:
        raise UsageError(
            f"{outputs.journal} is finished, and only JSONL can be added to; drop `resume=True` "
            "to replace it"
        )
    if outputs.file:
        journal.check_output_is_ours()
    return journal


@contextmanager
def _engine(task: Task, model: LoadedModel, jobs: int | None) -> Iterator[Engine]:
    if model.ray:
        from roicli.running.cluster import ray_engine

        with ray_engine(model.ray, task, model.weights, model.options) as engine:
            yield engine
    else:
        yield partial(model.detector.map, partial(task, model.detector), jobs=jobs)


def _to_journal(run: Run, journal: Journal, files: SideFiles) -> None:
    run.tally.failed_before = journal.failed.total()
    try:
        for outcome in run.outcomes(journal.done, journal.failed):
            journal.append(outcome.line)
    except NotOursError:  # the name of a piped image or of a page, unknown until now
        journal.discard()
        if files.results:
            files.results.undo()
        raise
    if journal.keeps_earlier_output and not run.tally.has_results:
        journal.discard()
        files.keep_earlier()
        warn("no image succeeded, so the earlier output is kept")
    else:
        files.finish()
        journal.finish()


def _to_stream(
    run: Run, files: SideFiles, outputs: Outputs, render: Render | None, stream: Stream
) -> None:
    pieces: Iterable[bytes] = (
        (outcome.image_file or b"") if outputs.format.image_file else outcome.line
        for outcome in run.outcomes()
    )
    pieces = render(pieces) if render else pieces
    if outputs.path:  # a device or a named pipe
        with outputs.path.open("ab", buffering=0) as device:
            device.writelines(pieces)
    else:
        stream(pieces)
    if run.tally.has_results:
        files.finish()
    else:
        files.keep_earlier()
