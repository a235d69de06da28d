"""pandas' SAS reader, corrected for the files that R's haven writes."""

from typing import Any, ClassVar

from pandas.io.sas.sas7bdat import SAS7BDATReader

_PandasReader: Any = SAS7BDATReader


def _read_full_subheader(reader: Any, offset: int, length: int) -> None:
    """pandas 3.1 drops the last 12 bytes, where haven stores column names and date formats."""
    _PandasReader._process_columntext_subheader(reader, offset, length)
    signature_length = reader._int_length
    text = reader._read_bytes(offset + signature_length, length - signature_length)
    reader.column_names_raw[-1] = text


class SasReader(_PandasReader):  # type: ignore[misc]
    _subheader_processors: ClassVar = [
        _read_full_subheader if method is _PandasReader._process_columntext_subheader else method
        for method in _PandasReader._subheader_processors
    ]
