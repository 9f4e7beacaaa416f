"""The mapping as lists: its slices, and the keys that were dropped, added or passed through."""

from __future__ import annotations

from collections.abc import Sequence

from ....core.plan.slice_table import operations
from ..state.session import Session
from ..state.slices import Focus, SliceMap
from ..theme import colours
from ..widgets.tables import Table


class _LinkedTable(Table):
    """Each row stands for a source and an output, either of which may be None."""

    def __init__(self, session: Session, name: str, columns: dict[str, int]) -> None:
        super().__init__(name, columns)
        self._session = session
        self._ends: Sequence[tuple[str | None, str | None]] = ()
        self.shade = self._shade
        self.pointed.connect(lambda position: session.point_at(self._focus(position)))
        self.picked.connect(lambda position: session.select(self._focus(position)))

    def reveal(self, focus: Focus) -> None:
        found = (n for n, ends in enumerate(self._ends) if focus.holds(*ends))
        if focus.sources or focus.outputs:
            self.scroll_to_row(next(found, None))

    def _focus(self, position: int) -> Focus:
        if position < 0:
            return Focus()
        source, output = (frozenset(() if key is None else (key,)) for key in self._ends[position])
        return Focus(source, output, self)

    def _shade(self, position: int) -> str | None:
        if self._session.selection.holds(*self._ends[position]):
            return colours().selected
        return colours().raised if self._session.hover.holds(*self._ends[position]) else None


class SliceTable(_LinkedTable):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Slices", {"Source": 0, "Destination": 0, "On the way": 96})

    def show_slices(self, slices: SliceMap) -> None:
        def cells(position: int) -> list[str]:
            parts = [
                (each.source_text, each.destination_text, ", ".join(operations(slices.plan, each)))
                for each in slices.slices(*slices.rows[position])
            ]
            return ["; ".join(dict.fromkeys(texts)) for texts in zip(*parts, strict=True)]

        self._ends = slices.ends
        self.show_rows(len(slices.rows), cells)


class FateTable(_LinkedTable):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Dropped, added and passed keys", {"Fate": 130, "Key": 0})

    def show_slices(self, slices: SliceMap) -> None:
        self._ends = slices.fate_ends
        self.show_rows(len(slices.fates), slices.fates.__getitem__)
