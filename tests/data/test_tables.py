from importlib.util import find_spec

import numpy as np
import pytest

from minidl import data
from minidl.data import tables
from tests.conftest import require

HEADER = "label,pixel1,pixel2,pixel3,pixel4"
ROWS = ["3,0,10,255,7", "1,5,0,0.5,128", "1,9,8,7,6"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
PIXELS = [[0, 10, 255, 7], [5, 0, 0.5, 128], [9, 8, 7, 6]]


def edited(change, header=HEADER):
    """The table after `change(cells, row)` on each row; the header is row 0."""
    rows = enumerate([header, *ROWS])
    return "\n".join(",".join(change(text.split(","), row)) for row, text in rows if text)


SAVED = {
    "clean": CLEAN,
    "no header": "\n".join(ROWS),
    "quoted": edited(lambda cells, row: [f'"{cell}"' for cell in cells]),
    "quoted and spaced": edited(lambda cells, row: [f' "{cell}"' for cell in cells]),
    "R write.csv": edited(lambda cells, row: [f'"{row or ""}"', *cells]),
    "R write.table": edited(lambda cells, row: [f'"{9 - row}"', *cells] if row else cells),
    "R matrix": CLEAN.replace(HEADER, "V1,V2,V3,V4,V5"),
    "R twice": edited(lambda cells, row: [str(row or ""), str(row or "X"), *cells]),
    "pandas index": edited(lambda cells, row: [str(row - 1) if row else "", *cells]),
    "pandas twice": edited(lambda cells, row: [str(row or "Unnamed: 0"), *cells]),
    "pandas numbered": edited(lambda cells, row: [*cells[1:], cells[0]], "label,0,1,2,3"),
    "pandas all numbered": edited(lambda cells, row: [str(row or ""), *cells], "0,1,2,3,4"),
    "reversed": edited(lambda cells, row: [*cells[::-1], str(row or "")]),
    "another label name": CLEAN.replace("label", "emotion"),
    "capitals": CLEAN.upper(),
    "remarks": edited(lambda cells, row: [*cells, ["Remarks", '"a, b"', "", "ok"][row]]),
    "margins": edited(lambda cells, row: ["", *cells, "", ""]),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas, no header": "\n".join(ROWS).replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n \n,,,,\n"),
    "title": "Digits 2024,,,,\nRows,3\n\n" + CLEAN,
    "title, no header": "Digits\n" + "\n".join(ROWS),
    "group names": "Truth,Top,,Bottom,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "numpy savetxt": edited(lambda cells, row: [f"{float(cell):e}" for cell in cells], ""),
    "numpy header": "# " + CLEAN,
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return data.read_csv(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_table(read, way):
    dataset = read(SAVED[way])
    assert (dataset.x.tolist(), dataset.labels.tolist()) == (PIXELS, [3, 1, 1])
    assert dataset.classes is None and dataset.labels.dtype == np.int64


@pytest.mark.parametrize("header", ["p1,p2,p3,p4,kind\n", ""])
def test_text_labels(read, header):
    dataset = read(header + '1,2,3,4,"boot, ankle"\n1,2,3,5, café \n1,2,3,6,cafe\u0301\n')
    assert (dataset.classes, dataset.labels.tolist()) == (["boot, ankle", "café"], [0, 1, 1])
    assert dataset.x[:, 3].tolist() == [4, 5, 6]


def test_digits_and_letters_as_classes(read):
    assert read(CLEAN.replace("\n3,", "\nA,")).classes == ["1", "A"]


def test_shape_and_order(read):
    text = "7,1,2,3,4,5,6"
    assert read(text, shape=(2, 3)).x.tolist() == [[[1, 2, 3], [4, 5, 6]]]
    assert read(text, shape=(2, 3, 1), order="F").x[..., 0].tolist() == [[[1, 3, 5], [2, 4, 6]]]
    with pytest.raises(ValueError, match="6 pixels beside the label; shape needs 4"):
        read(text, shape=(2, 2))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",10,", ",,"), r"row 2, column 3 \('pixel2'\) is missing"),
        (CLEAN.replace("128", "NA"), r"row 3, column 5 \('pixel4'\) is 'NA'"),
        (CLEAN.replace("128", "nan"), "row 3, column 5 .* not a finite number"),
        (CLEAN.replace("128", "1e99"), "row 3, column 5 .* not a finite number"),
        (CLEAN.replace("128", '"1,280"'), "row 3, column 5 .* is '1,280'"),
        (CLEAN.replace("\n3,", "\n,"), "row 2, column 1 .* is missing"),
        (CLEAN.replace("\n3,", "\n#N/A,"), "row 2, column 1 .* not a label"),
        (CLEAN.replace("\n3,", "\nthree,"), "row 2, column 1 .* not a label"),
        (CLEAN[:-5], "row 4, column 4 .* is missing"),
        (CLEAN + '"2', "row 5 ends inside quotes"),
        (CLEAN + "1,2,3,4,5,6", "row 5 has 6 cells, but the table has 5"),
        (CLEAN + CLEAN, "row 5, column 2 .* is 'pixel1'"),
        ("3,NA,NA,NA,NA\n" + "\n".join(ROWS), "row 1, column 2 is 'NA'"),
        ("3,0\n" + "\n".join(ROWS), "row 1, column 3 is missing"),
        (CLEAN.replace("label", "pixel0"), "no column is called 'label'"),
        (CLEAN.replace("pixel4", "Label"), "several columns"),
        (edited(lambda cells, row: [*cells, str(row or "age")]), "'age'.* not look like a pixel"),
        (HEADER, "no rows"),
        ("", "no rows"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("\n3,", "\né,").encode("cp1252"), "UTF-8"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(ValueError, match=rf"^cannot read .*t\.csv: .*{message}"):
        read(content)


def test_what_is_ambiguous_is_asked(read):
    label_last = "".join(f"0,{i},{2 * i},{i % 3}\n" for i in range(40))
    with pytest.raises(ValueError, match="label=-1"):
        read(label_last)
    assert read(label_last, label=-1).labels.tolist() == [i % 3 for i in range(40)]
    with pytest.raises(ValueError, match="which column holds the labels"):
        read("".join(f"{i},{i % 3},{i % 7}.5,0\n" for i in range(40)))  # row numbers come first
    counting = "0,1,2,3,4\n" + "\n".join(ROWS)
    with pytest.raises(ValueError, match="may be a header"):
        read(counting)
    assert [len(read(counting, header=header, label=0)) for header in (True, False)] == [3, 4]


def test_a_table_of_several_chunks(read, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK", 20)
    dataset = read(CLEAN + "\n".join(ROWS * 20))
    assert (dataset.x.tolist(), dataset.labels.tolist()) == (PIXELS * 21, [3, 1, 1] * 21)
    with pytest.raises(ValueError, match="row 65, column 2"):
        read(CLEAN + "\n".join([*ROWS * 20, "1,x,0,0,0"]))


def test_an_endless_row_is_refused(read):
    with pytest.raises(ValueError, match="row 1 is over the limit"):
        read("1," * tables.MAX_LINE)


def test_the_faces_table_is_the_resized_faces(data_dir):
    require(find_spec("scipy"), "SciPy")
    from scipy.io import loadmat

    folder = data_dir / "olivetti"
    faces = loadmat(folder / "olivettifaces.mat")["faces"]
    table = data.read_csv(folder / "test_28.csv", shape=(28, 28, 1), order="F")
    face = faces[:, 253].reshape(64, 64).T[..., None] / 242
    assert len(table) == 40 and table[0][1] == 25
    resized = data.transforms.Resize(28, "bilinear_no_antialias")(face)
    np.testing.assert_allclose(resized, table[0][0], atol=1e-5)
