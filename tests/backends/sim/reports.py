import pytest

import rooftile as rt


def fault(launch, *args, error=rt.KernelError):
    """The text of the error that a launch must raise."""
    with pytest.raises(error) as caught:
        launch(*args)
    return str(caught.value)
