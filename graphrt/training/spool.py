"""A list that lives in a temporary file, so that its length costs disk and not memory."""

import array
import pickle
import shutil
import tempfile
import weakref
from typing import Any

from graphrt.errors import GraphrtError
from graphrt.forks import Lock


class Spool:
    """Several threads may use it. The file has no name, so it holds only what this process put there."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array.array("q", [0])
        self._lock = Lock()
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        with self._lock():
            self._file.seek(self._ends[index])
            data = self._file.read(self._ends[index + 1] - self._ends[index])
        return pickle.loads(data)

    @property
    def is_crowded(self) -> bool:
        """Whether it has taken a quarter of the room that its disk had."""
        return 3 * self._ends[-1] > shutil.disk_usage(tempfile.gettempdir()).free

    def append(self, item: Any) -> int:
        """Add `item`, and return its index."""
        data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        with self._lock():
            try:
                self._file.seek(self._ends[-1])
                self._file.write(data)
            except OSError as error:
                raise GraphrtError(
                    f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room."
                ) from error
            self._ends.append(self._ends[-1] + len(data))
            return len(self) - 1
