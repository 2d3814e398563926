"""`convcache export --format xla`: chooses the format for a path, and reports what is left out."""

from collections import Counter
from pathlib import Path

from convcache._cli import output
from convcache._core.checks import InvalidInputError
from convcache._formats.xla import text, writing
from convcache._formats.xla.conversion import is_converted
from convcache._formats.xla.selection import Selection

XLA_FORMATS = ("legacy", "new", "directory")


def export_xla(selection: Selection, path: Path, format_: str | None) -> tuple[Counter[Path], int]:
    """Writes an XLA file or directory. Returns the entries written, and the number left out."""
    total = len(selection) + selection.left_out
    format_ = format_ or _default_format(selection, path)
    if selection.unconverted and format_ != "legacy":
        output.warn(selection.unconverted_warning())
    if format_ != "directory" and writing.is_text_name(path):
        _drop_unknown_to_text(selection)

    if format_ == "directory":
        count = _write_directory(selection, path)
    elif format_ == "legacy":
        writing.write_file(path, selection.legacy, None)
        count = len(selection.legacy)
    elif format_ == "new":
        writing.write_file(path, None, selection.new)
        count = len(selection.new)
    else:
        writing.write_file(path, selection.legacy, selection.new)
        count = len(selection)
    return Counter({path: count}), total - count


def _default_format(selection: Selection, path: Path) -> str:
    if not writing.is_text_name(path):
        return "both"
    has_new = not all(map(is_converted, selection.new))
    if has_new and selection.legacy:
        raise InvalidInputError(
            "the entries are in both of XLA's formats, and a text file holds one."
            " Export to a .pb, which holds both, or choose with --xla-format"
        )
    if selection.legacy:
        output.warn(
            "This is the legacy format, which JAX ignores from 0.11.2."
            " Export to a .pb for both formats, or give --xla-format new."
        )
    return "new" if has_new else "legacy"


def _drop_unknown_to_text(selection: Selection) -> None:
    before = len(selection)
    selection.legacy = list(filter(text.fits_text_format, selection.legacy))
    selection.new = list(filter(text.fits_text_format, selection.new))
    if dropped := before - len(selection):
        output.warn(
            f"Text cannot hold {output.entries(dropped)} with fields that this release does not"
            " know. Export to a .pb to keep them."
        )


def _write_directory(selection: Selection, folder: Path) -> int:
    written = writing.write_directory(folder, selection.new)
    kept = {entry.key.target.SerializeToString(): entry.value for entry in written}
    contests = {
        (winner, entry.value.optimal_backend_version)
        for entry in selection.new
        if (winner := kept[entry.key.target.SerializeToString()].optimal_backend_version)
        != entry.value.optimal_backend_version
    }
    for winner, loser in sorted(contests):
        output.warn(
            f"A directory holds one version of each key, so {winner} displaced {loser}."
            " Choose with --version, or export a file, which holds them all."
        )
    return len(written)
