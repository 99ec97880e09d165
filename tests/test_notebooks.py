import json
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def test_the_tour_runs_and_fits_its_budget():
    scope = {"__name__": __name__}
    for cell in json.loads((NOTEBOOKS / "fitting_a_budget.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)
    assert scope["plan"].peak_bytes <= scope["budget"]
    assert scope["error"] < 1e-4
    assert scope["state"].step == 11
