import pickle
import shutil
import sys

import pytest

from orchestrator.errors import UserError
from orchestrator.study.code import CodeRef

FILES = {
    "my-net.py": "import json, blocks\nimport deep.er\nfrom . import near\n"
    "def f():\n    from late import D\n    return blocks.A + deep.er.B + near.C + D",
    "blocks.py": "from layers import A",
    "layers/__init__.py": "from .one import A",
    "layers/one.py": "A = 1",
    "deep/er.py": "B = 10",
    "near.py": "C = 100",
    "late.py": "D = 1000",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8-sig")
    return CodeRef(folder / "my-net.py", "f")


def test_code_holds_what_it_imports_and_runs_without_its_files(tmp_path):
    code = write(tmp_path / "a", FILES | {"unused.py": "", "json/notes.txt": ""}).read()
    assert code.files.keys() == FILES.keys()
    shutil.rmtree(tmp_path / "a")
    assert pickle.loads(pickle.dumps(code)).function()() == 1111
    assert not {"blocks", "layers", "deep", "late"} & sys.modules.keys()
    assert not list(tmp_path.iterdir())


def test_neighbours_of_one_name_stay_apart_and_count_towards_the_key(tmp_path):
    a, b, moved = (
        write(tmp_path / name, FILES | changes).read()
        for name, changes in (("a", {}), ("b", {"layers/one.py": "A = 2"}), ("c", {"unused.py": ""}))
    )
    assert (a.function()(), b.function()()) == (1111, 1112)
    assert a.key == moved.key != b.key


@pytest.mark.parametrize("text", ["\nA = 1 / 0", "\nA = ("])
def test_an_error_in_a_neighbour_gives_its_file_and_line(tmp_path, text):
    with pytest.raises(UserError, match=r"\(one.py, line 2\)"):
        write(tmp_path, FILES | {"layers/one.py": text}).read().function()
