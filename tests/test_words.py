"""A name stands for one thing."""

import re
from collections import Counter
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"


def test_no_two_shared_classes_have_one_name():
    texts = (path.read_text() for path in SOURCE.rglob("*.py"))
    names = Counter(name for text in texts for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert [name for name, count in names.items() if count > 1] == []
