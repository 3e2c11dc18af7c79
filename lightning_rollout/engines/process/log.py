"""The part of an engine's log that explains a failure."""

import os
import re
from collections import deque
from pathlib import Path

_TAIL_LINES = 30
_MOST_ERRORS = 8
_LONGEST_ERROR = 1000
# A traceback's last line, perhaps behind vLLM's names for the process and the logger.
_ERROR = re.compile(r"(?:\([^)]*\) )*(?:ERROR [^\]]*\] )?([\w.]*(?:Error|Exception)(?:: .*)?|Fatal Python error: .*)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class EngineLog:
    """Reads what is written to `path` from now on. It stays readable after the file is removed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open(errors="replace")
        self._file.seek(0, os.SEEK_END)
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._errors: deque[str] = deque(maxlen=_MOST_ERRORS)

    def explanation(self) -> str:
        """vLLM's processes each report the failure of the one below, so the cause can be far above the end."""
        for line in self._file:
            self._tail.append(line)
            plain = _COLOUR.sub("", line).rstrip()
            found = _ERROR.fullmatch(plain[:_LONGEST_ERROR])
            if found:
                self._note(found[1])
        ending = f"End of {self._path}:\n{''.join(self._tail)}"
        if not self._errors:
            return ending
        listed = "".join(f"  {error}\n" for error in self._errors)
        return f"{ending}The errors in that log, of which the first is usually the cause:\n{listed}"

    def close(self) -> None:
        self._file.close()

    def _note(self, error: str) -> None:
        if error not in self._errors:
            self._errors.append(error)
