import itertools
import re

import numpy as np
import pytest
import torch

from trajops import MotionLibrary

VALUES = [
    [0.5, -1.25, 0.75, 0.5, 0.5, -0.5, 0.5, 1.234, -2.0],
    [0.25, 1e-05, 0.8, 0.6, 0.0, 0.8, 0.0, 0.001, 3.0],
    [1.0, 2.0, 3.0, 0.0, 1.0, 0.0, 0.0, 7.5, 0.0],
]
ROWS = [[repr(value) for value in row] for row in VALUES]
HEADER = ["x", "y", "z", "qw", "qx", "qy", "qz", "knee 1", "épaule"]


def text(rows=ROWS, delimiter=",", mark=".", cell="{}", end="\n"):
    return "".join(delimiter.join(cell.format(c.replace(".", mark)) for c in row) + end for row in rows)


def load(folder, content, name="clip.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return MotionLibrary.load(folder, **{"source_fps": 30, "quat_order": "wxyz"} | options)


def table_of(library):
    return torch.cat([library.fields[name] for name in ("root_pos", "root_quat", "joint_pos")], 1)


FORMS = {
    "clean": text(),
    "no last newline": text().rstrip(),
    "header": text([HEADER, *ROWS]),
    "header and units": text([HEADER, ["m"] * 3 + ["-"] * 4 + ["rad"] * 2, *ROWS]),
    "title": "Walk 3, take 2; 2024\n" + text(),
    "padded title and header": "Walk,,,,,,,,\n,,,,,,,,\n" + text([HEADER, *ROWS]),
    "comments": "# 1,2,3\n" + text() + "# end\n",
    "banners and a row put aside": "########\n## Walk ##\n#FPS 30\n#" + text(ROWS[:1]) + text() + "#END\n",
    "remarks that name no column": "# Turn 90 degrees, quaternions converted from xyzw\n" + text(),
    "commented frame column": "# "
    + text([["frame", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "joints named like units": text([[*HEADER[:7], "degas", "hand_frame"], *ROWS]),
    "code fence": "```csv\n" + text() + "```\n",
    "pandas header": text([list("012345678"), *ROWS]),
    "pandas index": text([["", *"012345678"], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "frame column": text([["Frame", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS, 1))]),
    "semicolons": text(delimiter=";"),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "tabs": text([HEADER, *ROWS], "\t"),
    "spaces": text(delimiter=" ", cell="{:>8}"),
    "spaces under a title": "a slow walk with both arms raised up\n" + text(delimiter=" "),
    "comma and space": text(delimiter=", "),
    "decimal commas": text(delimiter=";", mark=","),
    "decimal commas and tabs": text(delimiter="\t", mark=","),
    "decimal commas and spaces": text(delimiter=" ", mark=","),
    "quoted decimal commas": text(mark=",", cell='"{}"'),
    "margins": text([["", *row, "", ""] for row in [HEADER, *ROWS]]),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "empty rows": text(end="\n\n ,,,\n"),
    "minus sign": text().replace("-", "\N{MINUS SIGN}"),
    **{name: text().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "cp1252": text([HEADER, *ROWS]).encode("cp1252"),
    "cp1252 and no-break spaces": text(delimiter=",\xa0").encode("cp1252"),
    "shift_jis": ("歩く\n" + text([[*HEADER[:7], "膝", "肩"], *ROWS])).encode("shift_jis"),
    "minus sign in utf-16-le": text().replace("-", "\N{MINUS SIGN}").encode("utf-16-le"),
    "a remark that names an encoding": "# encoding: cp037\n" + text(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_file(tmp_path, form):
    library = load(tmp_path, FORMS[form], "Clip.CSV")
    assert torch.equal(table_of(library), torch.tensor(VALUES))
    assert (library.names, library.quaternions, library.metadata) == (["Clip"], {"root_quat": "wxyz"}, {})


def with_cell(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (text([HEADER]), "no rows of numbers"),
        (text([ROWS[0], ROWS[1][:-1], ROWS[2]]), "line 2: the row has 8 values, and the others have 9"),
        (text([ROWS[0][:2], *ROWS]), "line 1: the row has 2 values"),
        (text()[:-9], "line 3: the row has 7 values"),
        (text([[*HEADER, "hip"], *ROWS]), "9 values, but the header names 10"),
        ("title\n\n" + text(with_cell(1, 2, " ")), "line 4, column 3: the cell is empty"),
        (text(with_cell(0, 0, "")), "line 1, column 1: the cell is empty"),
        (text(with_cell(0, 0, "#REF!")), "line 1, column 1: '#REF!' is not a number"),
        (text(with_cell(1, 0, "#NV"), ";", ","), "line 2, column 1: '#NV' is not a number"),
        (text(with_cell(2, 0, "#####")), "line 3, column 1: '#####' is not a number"),
        (text(with_cell(1, 0, "#¡VALOR!"), "\t"), "line 2, column 1: '#¡VALOR!' is not a number"),
        (text([["#N/D"] * 9, *ROWS]), "line 1, column 1: '#N/D' is not a number"),
        (text([["N/A"] * 9, *ROWS]), "line 1, column 1: 'N/A' is not a number"),
        (text(with_cell(2, 8, "1_0")), "line 3, column 9: '1_0' is not a number"),
        ("\n" + text(with_cell(1, 8, "NaN")), r"line 3: joint_pos\[1\] is nan"),
        (text(with_cell(2, 4, "0.5")), "line 3: the quaternion root_quat has length 0.5"),
        (text(with_cell(1, 7, "1,234"), ";"), "line 2, column 8: '1,234' is ambiguous"),
        (text([ROWS[0], ROWS[2]], mark=","), "both the delimiter and the decimal mark"),
        (text([[str(i / 30), *row] for i, row in enumerate(ROWS)]), "extra first column"),
        (text([row[:6] for row in ROWS]), "got 6 values"),
        (text([[*"xyz", "qx", "qy", "qz", "qw", "a", "b"], *ROWS]), "order xyzw, but quat_order is 'wxyz'"),
        (text([["x", "z", "y", *HEADER[3:]], *ROWS]), "its header begins x, z, y"),
        (text([row[::-1] for row in [[*HEADER, "a"], *([*row, "1"] for row in ROWS)]]), "header begins a,"),
        (text([[f"{cell}m" for cell in ROWS[0]], *ROWS]), "line 1, column 1: '0.5m' is not a number"),
        (text().encode("utf-16")[:-1], "cut short"),
        (text().encode() + bytes(3), "line 4: it is not text"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"clip\.csv.*{message}"):
        load(tmp_path, content)


@pytest.mark.parametrize("option", ["source_fps", "quat_order"])
def test_rate_and_order_must_be_given(tmp_path, option):
    with pytest.raises(ValueError, match=rf"clip\.csv.*pass {option}"):
        load(tmp_path, text(), **{option: None})


XYZW_HEADERS = [
    "# x,y,z,qx,qy,qz,qw,knee,hip",
    "# x,y,z,qx,qy,qz,qw,...",
    "#x y z qx qy qz qw joints",
    "# take 2\n# x, y, z, q.x, q.y, q.z, q.w, knee, hip\n# 30 fps",
    "x_pos,y_pos,z_pos,x_quat,y_quat,z_quat,w_quat,knee,hip",
    "root pos x,root pos y,root pos z,root rot x,root rot y,root rot z,root rot w,knee,hip",
    "px,py,pz,quat_x_w,quat_y_w,quat_z_w,quat_w_w,knee,hip",
    "x (m),y (m),z (m),RotX [-],RotY [-],RotZ [-],RotW [-],knee,hip",
    "x,y,z,quat_xyzw_0,quat_xyzw_1,quat_xyzw_2,quat_xyzw_3,knee,hip",
    "# root position (3), root quaternion (xyzw), joints",
]


@pytest.mark.parametrize("header", XYZW_HEADERS)
def test_a_header_gives_the_order_and_refuses_another(tmp_path, header):
    content = f"{header}\n{text()}"
    library = load(tmp_path, content, quat_order=None)
    assert library.quaternions == {"root_quat": "xyzw"}
    assert torch.equal(table_of(library), torch.tensor(VALUES))
    with pytest.raises(ValueError, match=r"clip\.csv.*order xyzw, but quat_order is 'wxyz'.*header='ignore'"):
        load(tmp_path, content)
    assert load(tmp_path, content, header="ignore").quaternions == {"root_quat": "wxyz"}
    with pytest.raises(ValueError, match="pass quat_order"):
        load(tmp_path, content, header="ignore", quat_order=None)


@pytest.mark.parametrize(
    "header",
    [
        text([[*HEADER[:7], "knee (deg)", "hip (deg)"]]),
        "# " + text([[*HEADER[:7], "knee_deg", "hip_deg"]]),
        text([HEADER, ["m"] * 3 + ["-"] * 4 + ["°"] * 2]),
        "# Joint angles are in degrees.\n",
    ],
)
def test_joints_in_degrees(tmp_path, header):
    expected = torch.tensor(VALUES)
    for options in {"degrees": False}, {"header": "ignore"}:
        assert torch.equal(table_of(load(tmp_path, header + text(), **options)), expected)
    expected[:, 7:] *= torch.pi / 180
    for content, degrees in (header + text(), None), (header + text(), True), (text(), True):
        found = table_of(load(tmp_path, content, degrees=degrees))
        torch.testing.assert_close(found, expected, atol=0, rtol=1e-6)


def test_degrees_are_refused_under_a_header_that_says_radians(tmp_path):
    with pytest.raises(ValueError, match=r"clip\.csv: its header says radians"):
        load(tmp_path, FORMS["header and units"], degrees=True)


@pytest.mark.parametrize("mark", ["", "# "])
@pytest.mark.parametrize("name", ["time", "frame", "Time (s)", "timestamp", "frame_idx"])
def test_a_clock_is_no_joint(tmp_path, mark, name):
    content = mark + text([[*HEADER[:-1], name], *ROWS])
    with pytest.raises(ValueError, match=rf"clip\.csv.*has the column '{re.escape(name)}'"):
        load(tmp_path, content)
    assert torch.equal(table_of(load(tmp_path, content, header="ignore")), torch.tensor(VALUES))


def test_an_ignored_header_may_have_any_width(tmp_path):
    library = load(tmp_path, text([[*HEADER, "hip"], *ROWS]), header="ignore")
    assert torch.equal(table_of(library), torch.tensor(VALUES))


def test_headers_must_agree_on_the_joints(tmp_path):
    load(tmp_path, text(), "a.csv")
    load(tmp_path, text([HEADER, *ROWS]), "b.csv")
    with pytest.raises(ValueError, match=r"c\.csv.*joint\[0\] is 'épaule', but in .*b\.csv it is 'knee 1'"):
        load(tmp_path, text([HEADER[:7] + HEADER[:6:-1], *ROWS]), "c.csv")


def test_real_clips(data):
    library = MotionLibrary.load(data / "motion/g1", source_fps=30, quat_order="wxyz")
    assert library.lengths.tolist() == [150, 150, 120, 150, 150]
    tables = [np.loadtxt(data / f"motion/g1/{name}.csv", delimiter=",") for name in library.names]
    np.testing.assert_array_equal(table_of(library), np.concatenate(tables).astype(np.float32))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-16-le", "utf-16-be", "gbk", "shift_jis", "cp1251", "mac_roman"]
)
def test_a_tiny_file_with_a_title_in_any_encoding(tmp_path, encoding):
    titles, file = ["Übung", "# café", "歩く", "Прыжок", "é", "µ"], tmp_path / "clip.csv"
    for title, delimiter, rows, joint in itertools.product(titles, ",; \t", (1, 2), ("0.5", "0.25")):
        lines = [title, *[delimiter.join([*"0011000", joint])] * rows, ""]
        file.write_bytes("\n".join(lines).encode(encoding, "replace"))
        library = MotionLibrary.load(file, source_fps=30, quat_order="wxyz")
        assert library.fields["joint_pos"].tolist() == [[float(joint)]] * rows


def under(tmp_path, header, **options):
    rows = [f"0,0,1,0,0.6,0,0.8,{joint},0.25,{joint}" for joint in (0.5, 0.75, 0.5)]
    (tmp_path / "clip.csv").write_text("\n".join([header, *rows]))
    return MotionLibrary.load(tmp_path, source_fps=30, **options)


@pytest.mark.parametrize(
    "header",
    [
        "# columns: x y z qx qy qz qw a b c",
        "# x,y,z,qx,qy,qz,qw + 3 joints",
        "# root_pos(x,y,z), root_quat(x,y,z,w), joints",
        "# pos(3), qx,qy,qz,qw, joints",
        "x,y,z,q[x],q[y],q[z],q[w],a,b,c",
    ],
)
def test_an_order_spelled_anywhere_in_a_header(tmp_path, header):
    assert under(tmp_path, header).quaternions == {"root_quat": "xyzw"}
    with pytest.raises(ValueError, match="in the order xyzw, but quat_order is 'wxyz'"):
        under(tmp_path, header, quat_order="wxyz")


@pytest.mark.parametrize(
    "header",
    [
        "# quaternion xyzw -> wxyz",
        "# protomotions xyzw2wxyz",
        "# layout: px py pz qw qx qy qz ...",
        "# layout: x y z w x y z ...",
        "# G1 (degrees of freedom: 29)",
        "# joints in radians, not in degrees",
        "x,y,z,qw,qx,qy,qz,thumb,index,T",
    ],
)
def test_a_header_that_contradicts_nothing(tmp_path, header):
    library = under(tmp_path, header, quat_order="wxyz")
    assert library.fields["joint_pos"][1].tolist() == [0.75, 0.25, 0.75]


@pytest.mark.parametrize("name", ["sim_time", "timestamp_ns", "frame_no", "Frame Num"])
def test_other_names_of_clocks_and_counters(tmp_path, name):
    with pytest.raises(ValueError, match=f"has the column '{name}'"):
        under(tmp_path, f"x,y,z,qw,qx,qy,qz,a,b,{name}")


def test_a_very_long_cell_that_is_no_number(tmp_path):
    with pytest.raises(ValueError, match="line 1, column 10"):
        under(tmp_path, "0,0,1,1,0,0,0,0,0," + "1" * 100_000 + "x", quat_order="wxyz")
