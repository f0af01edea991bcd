"""What a user on an older Python runs: `python THIS_FILE docs/importing.md`, without tmdiag.

It writes NAME.npz with the docs' snippet, NAME.pkl with the model, and NAME.npy with its outputs.
"""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
from pyTsetlinMachine import tm
from sklearn.datasets import load_digits
from tmu.models.classification.coalesced_classifier import TMCoalescedClassifier
from tmu.models.classification.vanilla_classifier import TMClassifier
from tmu.models.regression.vanilla_regressor import TMRegressor

snippet = {}
exec(re.search(r"```python\n(import json.*?)```", Path(sys.argv[1]).read_text(), re.S)[1], snippet)
pixels, digits = load_digits(return_X_y=True)
bits, labels = (pixels[:300] > 7).astype(np.uint32), digits[:300].astype(np.uint32)
images, regression_targets = bits.reshape(-1, 4, 16), bits[:, 18:22] @ [1.5, 3, -2, 4]
np.savez("samples.npz", bits=bits, labels=labels)

options = {"max_included_literals": 4, "type_iii_feedback": True, "feature_negation": False}
for name, (model, rows, targets) in {
    "tmu-vanilla": (TMClassifier(20, 15, 4.0, seed=1, **options), bits, labels),
    "tmu-patches": (TMClassifier(20, 15, 4.0, patch_dim=(2, 5), seed=1), images, labels),
    "tmu-coalesced": (TMCoalescedClassifier(20, 15, 4.0, weighted_clauses=True), bits, labels),
    "tmu-regressor": (TMRegressor(40, 30, 3.0, weighted_clauses=True), bits, regression_targets),
    "py-classes": (tm.MultiClassTsetlinMachine(21, 3, 4.0, weighted_clauses=True), bits, labels),
    "py-patches": (tm.MultiClassConvolutionalTsetlinMachine2D(20, 8, 4.0, (2, 5)), images, labels),
    "py-regressor": (tm.RegressionTsetlinMachine(40, 30, 3.0), bits, regression_targets),
}.items():
    model.fit(rows, targets, epochs=3)
    snippet["export_tmdiag"](model, f"{name}.npz")
    np.save(f"{name}.npy", model.predict(rows))
    Path(f"{name}.pkl").write_bytes(pickle.dumps(model))
