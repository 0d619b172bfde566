"""The errors that commands report without a traceback."""

from pydantic import ValidationError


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
