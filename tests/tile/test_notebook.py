import ast
import json
from pathlib import Path

NOTEBOOK = Path(__file__).parents[2] / "examples" / "partitioning.ipynb"
SHOWN_BY = {"image/svg+xml": "_repr_svg_", "text/html": "_repr_html_"}


def test_the_notebooks_cells_run_and_give_its_stored_outputs():
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    code, names = [cell for cell in cells if cell["cell_type"] == "code"], {}
    assert code
    for cell in code:
        *statements, last = ast.parse("".join(cell["source"])).body
        exec(compile(ast.Module(statements, []), NOTEBOOK.name, "exec"), names)
        value = eval(compile(ast.Expression(last.value), NOTEBOOK.name, "eval"), names)
        (output,) = cell["outputs"]
        (kind,) = SHOWN_BY.keys() & output["data"].keys()
        assert "".join(output["data"][kind]) == getattr(value, SHOWN_BY[kind])()
