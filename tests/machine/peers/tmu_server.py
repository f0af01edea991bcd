"""Runs in tmu's interpreter, and calls methods of the models that `tmu_bridge` sends over stdin."""

import os
import pickle
import sys

replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # tmu logs to stdout
while sys.stdin.buffer.peek(1):
    model_class, state, method, args, kwargs = pickle.load(sys.stdin.buffer)
    model = model_class.__new__(model_class)
    vars(model).update(state)
    for attribute in state.values():  # an unpickled cache keeps its key, but not its data
        if hasattr(attribute, "array_hash"):
            attribute.array_hash = None
    result = getattr(model, method)(*args, **kwargs)
    pickle.dump((vars(model), result), replies)
    replies.flush()
