import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "loss"), [("cmim.md", "cmim"), ("ssql.md", "ssql")])
def test_the_examples_train_the_model_and_the_heads(page, loss):
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL):
        exec(example, scope)
    assert all(weight.grad.norm() > 0 for weight in (scope["model"].conv1.weight, next(scope[loss].parameters())))
