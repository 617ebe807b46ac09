"""The two ways a job can fail. Each message names the cause and the fix."""


class MeasureflowError(Exception):
    """Base of every error that measureflow raises on purpose."""


class InputError(MeasureflowError, ValueError):
    """The input cannot be used as given. The command line exits with status 2."""


class ComputationError(MeasureflowError, RuntimeError):
    """The input was valid, but the computation failed. The command line exits with status 1."""


class MeasureflowWarning(UserWarning):
    """A notice that does not stop the job. The command line prints it as one line."""
