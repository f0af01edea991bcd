"""Run the example notebook in a real kernel, and check what its cells show."""

import sys

import nbclient
import nbformat

CHECKS = """
assert scores["first try"] + 0.03 < scores["fixed, in tmu"] < scores["tuned"], scores
print(scores)

import time
from tmdiag.evaluation.task_runner import Progress
from tmdiag.api import show_notebook_progress
with show_notebook_progress(None) as show:
    time.sleep(0.6)  # a quick call shows no bar, and on a fast machine all those above are quick
    show(Progress(stage="a <stage>", done=1, total=2))
"""


class RecordingNotebookClient(nbclient.NotebookClient):
    def process_message(self, message, cell, index):
        displayed_html.append(message["content"].get("data", {}).get("text/html", ""))
        return super().process_message(message, cell, index)


displayed_html = []
notebook = nbformat.read(sys.argv[1], 4)
notebook.cells.insert(0, nbformat.v4.new_code_cell("import tests.machine.peers.tmu_bridge"))
notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
RecordingNotebookClient(notebook, timeout=600).execute()

final_html = [
    output.get("data", {}).get("text/html", "")
    for cell in notebook.cells
    for output in cell.get("outputs", [])
]
assert sum(html.startswith("<iframe") for html in final_html) == 2
assert any(html.startswith("<progress") and "a &lt;stage&gt;" in html for html in displayed_html)
assert not any(html.startswith("<progress") for html in final_html)
print(
    notebook.cells[-1].outputs[0].text,
    sum("<progress" in html[:9] for html in displayed_html),
    "bars",
)
