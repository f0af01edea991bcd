"""Importing this makes tmu 0.8.3 usable on Python 3.15, unless a tmu is installed here.

Its Python classes are loaded from .venv-tmu, without their C library. The methods that need that
library run in tmu's own interpreter, on a copy of the model whose state is then copied back.
"""

import copyreg
import pickle
import subprocess
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from unittest.mock import Mock

from numpy.random import RandomState

_ENVIRONMENT = Path(__file__).parents[3] / ".venv-tmu"
_SITE_PACKAGES = str(_ENVIRONMENT / "lib/python3.12/site-packages")


class _CDataBase:
    """tmu leaves attributes of a class with this name out of its pickles."""

    def __add__(self, _):
        return self


@cache
def _start_server():
    command = [_ENVIRONMENT / "bin/python", Path(__file__).with_name("tmu_server.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _forward_method(model_class, method):
    def call_remote(model, *args, **kwargs):
        server = _start_server()
        pickle.dump((model_class, vars(model), method, args, kwargs), server.stdin, protocol=4)
        server.stdin.flush()
        state, result = pickle.load(server.stdout)
        vars(model).update(state)
        return result

    setattr(model_class, method, call_remote)


if not find_spec("tmu"):
    spec = PathFinder.find_spec("tmu", [_SITE_PACKAGES])
    sys.modules["tmu"] = module_from_spec(spec)
    sys.modules["tmu.tmulib"] = Mock(ffi=Mock(cast=lambda *_: _CDataBase()))
    sys.modules.setdefault("xxhash", Mock())
    # numpy 1 can't read numpy 2's pickle of a generator.
    copyreg.pickle(RandomState, lambda state: (RandomState, (), state.get_state()))

    from tmu.models.classification.coalesced_classifier import TMCoalescedClassifier
    from tmu.models.classification.vanilla_classifier import TMClassifier
    from tmu.models.regression.vanilla_regressor import TMRegressor

    for model_class in (TMClassifier, TMCoalescedClassifier, TMRegressor):
        for method in ("init", "fit", "predict"):
            _forward_method(model_class, method)
