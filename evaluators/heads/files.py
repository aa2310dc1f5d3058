"""Users' own files of heads, and tracebacks that show their code alone."""

import traceback
from pathlib import Path
from types import ModuleType

from stream.errors import InputError
from stream.runtime.user_code import defined_in, file_and_name, run_file

_OURS = ("evaluators.", "stream.")


def own_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not the driver's."""
    if isinstance(error, InputError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class HeadFiles:
    """Runs each file once a replay, so that an edit shows in the next."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def load(self, address: str) -> tuple[ModuleType, object]:
        """The module and the object that FILE.py:NAME names."""
        path, name = file_and_name(address)
        if path not in self._modules:
            try:
                self._modules[path] = run_file(path)
            except (Exception, SystemExit) as error:
                cause = own_traceback(error)
                raise InputError(f"{path} failed while it was loaded:\n{cause}") from None
        return self._modules[path], defined_in(self._modules[path], name)
