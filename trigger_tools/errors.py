"""The errors that commands report without a traceback."""

import re

from pydantic import ValidationError

# Torch's allocators on a GPU and a CPU, the kernel's, and those of the CUDA libraries.
_MESSAGES = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|can't allocate memory|Cannot allocate memory|_STATUS_ALLOC_FAILED"
)


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; commands exit with status 2."""


class RunStoppedError(RuntimeError):
    """A signal, a full disk or a loss that is not finite ended the run. Commands exit with status 1."""


class RunInterruptedError(RunStoppedError):
    """A signal ended the run, which wrote a checkpoint."""

    def __init__(self, step: int, remedy: str = "Add --load_checkpoint") -> None:
        super().__init__(f"Stopped by a signal and saved at step {step}. {remedy} to go on.")
        self.step = step


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside a message of ours."""
    if isinstance(error, ValidationError):  # Its own first line only counts the problems.
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ")[:400]
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also if that is only the cause of an error of ours, such as that a checkpoint cannot be read."""
    while error is not None:
        if isinstance(error, MemoryError) or _MESSAGES.search(str(error)):
            return True
        error = error.__cause__
    return False
