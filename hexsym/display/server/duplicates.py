"""The endpoints of the search page's duplicates view."""

from collections.abc import Sequence
from concurrent.futures import Executor

from hexsym.display import duplicate_captions as captions
from hexsym.display.server.base import JsonObject
from hexsym.display.server.duplicate_scan import DuplicateScan
from hexsym.display.server.request import Request
from hexsym.display.server.serialisation import add_captions, serialise_image
from hexsym.display.thumbnails import get_stale_reason
from hexsym.retrieval.duplicates.decisions import Decisions, write_decision
from hexsym.retrieval.duplicates.files import Copy, resolve_indexed_paths, restrict_group
from hexsym.retrieval.duplicates.volumes import Volumes
from hexsym.retrieval.index.view import View
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import MIB, PROCESS_PEAK
from hexsym.runtime.paths import FilePath

_MAX_DECISION_SIZE = 2000


class DuplicateEndpoints:
    """Serves the result of a background scan of one index, and records decisions about it.

    ``view`` is used only to reject a ``keep`` directory that has no indexed file.
    """

    def __init__(
        self,
        view: View,
        root: FilePath | None,
        keep: Sequence[FilePath],
        memory: int,
        worker: Executor,
    ) -> None:
        resolve_indexed_paths(view, keep)
        self._index, self._root, self._keep = view.index, root, keep
        self._memory, self._worker = memory, worker
        self._scan: DuplicateScan | None = None
        self._has_new_decision = False

    def pause_scan(self) -> None:
        """Let interactive requests take priority over any scan."""
        if self._scan:
            self._scan.pause()

    def stop_scan(self) -> None:
        """Stop any scan. Call it before the worker is shut down."""
        if self._scan:
            self._scan.stop()

    def list_groups(self, request: Request, version: str) -> JsonObject:
        """Return the scan's progress or a page of its groups. A new ``version`` restarts it."""
        page, view = request.get_page(12), request.view
        scan = self._get_scan(version, should_restart=bool(request.get_integer("again", 0, 0, 1)))
        if scan.result is None:
            return {"progress": scan.progress}
        if isinstance(scan.result, Exception):
            self._scan = None
            raise scan.result
        decisions, is_deleted = Decisions(view), Volumes(view).is_deleted
        groups = [
            restrict_group(group, lambda copy: not is_deleted(copy.path)) for group in scan.result
        ]
        groups = captions.sort_groups(filter(None, map(decisions.filter_group, groups)))
        redundant_sizes = [copy.image.size for group in groups for copy in group if copy.redundant]
        derived_sizes = [copy.image.size for group in groups for copy in group if copy.derived]
        options = "--move", captions.suggest_destination(self._index)
        return {
            "progress": None,
            "total": len(groups),
            "redundant": len(redundant_sizes),
            "bytes": sum(redundant_sizes),
            "derived": len(derived_sizes),
            "derived_bytes": sum(derived_sizes),
            "command": captions.format_command(
                self._index, *options, root=self._root, keep=self._keep
            ),
            "remarks": scan.warnings + captions.get_unchecked_warnings(groups),
            "groups": [_serialise_group(group, view) for group in groups[page]],
        }

    def record_decision(self, request: Request, version: str) -> JsonObject:
        """Record that each of ``images`` is distinct from the rest, and from all of ``others``."""
        parts = [[digest] for digest in _get_digests(request, "images")]
        parts += filter(None, [_get_digests(request, "others")])
        if len(parts) < 2:
            raise BadInputError("images and others must name at least two files")
        write_decision(parts, self._index, should_delete=bool(request.get_integer("undo", 0, 0, 1)))
        self._has_new_decision |= self._scan is not None and self._scan.version == version
        return {}

    def _get_scan(self, version: str, *, should_restart: bool) -> DuplicateScan:
        scan = self._scan
        if scan and self._has_new_decision:  # A decision only filters the result.
            scan.version, self._has_new_decision = version, False
        if scan is None or (
            scan.result is not None and (should_restart or scan.version != version)
        ):
            memory = self._memory - PROCESS_PEAK  # The server needs the rest.
            if memory < PROCESS_PEAK:
                minimum = 2 * PROCESS_PEAK // MIB
                raise BadInputError(f"duplicates need --memory {minimum}MiB or more")
            scan = DuplicateScan(self._index, self._root, self._keep, version, memory, self._worker)
            self._scan = scan
        return scan


def _get_digests(request: Request, name: str) -> list[str]:
    """Return a digest for each item of the parameter ``name``. Identical files repeat theirs."""
    images, digests = request.get_images(name, _MAX_DECISION_SIZE), []
    for reference in request.parameters[name].split(",") if images else ():
        if (image := images[reference]) is None:
            raise BadInputError(f"image {reference} is not in the index")
        digests.append(image.digest)
    return digests


def _serialise_group(group: Sequence[Copy], view: View) -> JsonObject:
    """Serialise a group. A file is retained if it or its kept file has changed since the scan."""
    stale = {copy.path: get_stale_reason(copy.path, copy.image.digest, view) for copy in group}
    reason = "it or its kept file has changed since they were compared"
    group = [
        copy.retain(reason) if copy.kept and (stale[copy.path] or stale[copy.kept]) else copy
        for copy in group
    ]
    members = [
        {
            **serialise_image(copy.image, copy.path),
            **copy.to_dict(),
            "stale": stale[copy.path] or None,
            "status": captions.format_status(copy),
            "style": captions.get_style(copy),
            "details": details,
            "close_ups": captions.compute_close_up_boxes(copy, group[0]),
        }
        for copy, details in zip(group, captions.format_details(group), strict=True)
    ]
    return {"members": add_captions(members)}
