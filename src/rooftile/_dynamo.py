"""Keeps Dynamo, the tracer of `torch.compile`, out of Rooftile and out of all that Rooftile calls.

Dynamo tells code apart by its file. So a call into this folder ends the graph and then runs as it
would uncompiled, and no function needs a wrapper. Generated functions that users call must be
compiled under a file name in this folder.

Importing Dynamo takes seconds, so it is told only once someone else has imported it.
"""

from __future__ import annotations

import os
import warnings
from types import FrameType
from typing import Any

_FOLDER = os.path.dirname(__file__)


def keep_out() -> None:
    try:
        _add_rules()
    except (ImportError, AttributeError) as error:  # it must not cost the user `import torch`
        warnings.warn(
            f"this torch cannot be told to keep torch.compile out of Rooftile ({error}). Use "
            "torch 2.7 or later, or call Rooftile from functions under @torch.compiler.disable",
            stacklevel=2,
        )


def _add_rules() -> None:
    from torch._dynamo import convert_frame, trace_rules

    # The functions of `rooftile.torch` only name a custom op, which belongs in the graph.
    ours = _contents(_FOLDER, "torch") + _contents(os.path.join(_FOLDER, "torch"), "__init__.py")
    trace_rules.SKIP_DIRS.extend(path.replace(os.sep, "/") for path in ours)
    trace_rules._recompile_re()

    # That stops inlining. Dynamo would still trace what we call, such as the user's own kernels.
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    convert, prefixes = convert_frame.CatchErrorsWrapper.__call__, tuple(ours)

    def convert_unless_ours(self: object, frame: FrameType, *args: Any, **kwargs: Any) -> Any:
        if not frame.f_code.co_filename.startswith(prefixes):
            return convert(self, frame, *args, **kwargs)
        # The verdict is kept with the code object, so each function is asked about once.
        return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))

    convert_frame.CatchErrorsWrapper.__call__ = convert_unless_ours


def _contents(folder: str, left_out: str) -> list[str]:
    return [os.path.join(folder, name) for name in os.listdir(folder) if name != left_out]
