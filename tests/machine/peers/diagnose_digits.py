"""A tmu user's script, which writes the model, samples and report to the working directory."""

from pathlib import Path

import tests.machine.peers.tmu_bridge  # noqa: F401

# isort: split
import numpy as np
from sklearn.datasets import load_digits
from tmu.models.classification.vanilla_classifier import TMClassifier

import tmdiag

pixels, labels = load_digits(return_X_y=True)
bits, labels = (pixels > 7).astype(np.uint32), labels.astype(np.uint32)
X, Y, test_X, test_Y = bits[:1000], labels[:1000], bits[1000:], labels[1000:]
model = TMClassifier(40, 40, 5.0, weighted_clauses=True, seed=1)
for _ in range(10):
    model.fit(X, Y)

report = tmdiag.diagnose(X, Y, machine=model, eval_samples=(test_X, test_Y))
print(tmdiag.format_report(report))

assert report.diagnosis.machine_accuracy == (model.predict(test_X) == test_Y).mean()
Path("report.json").write_text(report.model_dump_json())
tmdiag.save_machine(tmdiag.import_machine(model), "machine.npz")
np.savez("samples.npz", bits=X, labels=Y)
np.savez("eval.npz", bits=test_X, labels=test_Y)
