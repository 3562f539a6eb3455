"""A damaged file gives an error that names it, or a valid library: under a checksum, the true one."""

import io
import re
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.motion import test_bvh
from tests.motion.test_csv import FORMS, HEADER, ROWS, VALUES, table_of, text
from tests.motion.test_npz import assert_same, tracking
from tests.motion.writers import PICKLERS, gmr, mimickit, poselib, written
from trajops import MotionLibrary

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]

PIECES = st.binary(max_size=4) | st.sampled_from(
    [bytes([byte]) for byte in b'\0\xff\n\r\x0b\x1c\t ,;."#-e19(']
    + [b"nan", b"1e999", b"\xff" * 4]
    + [bytes([opcode]) for opcode in b")]}NRQabstu\x85\x93\x94"]
    + [b"h\x01", b"K\x00", b"J\xff\xff\xff\x7f"]
)
# Where, how many bytes go, and what takes their place. With None, the bytes that come replace as many.
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from([None, None, 0, 1, 9, 10**6]), PIECES), min_size=1, max_size=3
)


def damage(content, edits):
    for where, removed, piece in edits:
        start = int(where * len(content))
        content = content[:start] + piece + content[start + (len(piece) if removed is None else removed) :]
    return content


def load_in_bounded_memory(file, options):
    tracemalloc.start()
    try:
        return MotionLibrary.load(file, **options)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200e6  # Most of it is for the window that an lzma header may ask for.


def load(file, content, **options):
    """None for a clear refusal."""
    file.write_bytes(content)
    try:
        library = load_in_bounded_memory(file, options)
    except ValueError as error:
        message = str(error)
    else:
        assert all(len(x) == library.lengths.sum() for x in library.fields.values())
        assert all(x.isfinite().all() for x in library.at(0, [0.01, 1e9]).values())
        return library
    assert message.startswith(str(file))
    assert "\n" not in message
    return None


@pytest.fixture(scope="module", params=["stored", "compressed", "saved"])
def archive(request, tmp_path_factory):
    file = tmp_path_factory.mktemp("archive") / "clip.npz"
    (np.savez_compressed if request.param == "compressed" else np.savez)(file, **tracking(3))
    library = MotionLibrary.load(file)
    if request.param == "saved":
        library.save(file)
    return file, file.read_bytes(), library


@settings(max_examples=150)
@given(edits=EDITS)
def test_a_damaged_archive_is_refused_or_read_whole(archive, edits):
    file, content, expected = archive
    if (library := load(file, damage(content, edits))) is not None:
        assert_same(library, expected)


def test_no_byte_of_an_archives_directory_can_change_the_result(archive):
    file, content, expected = archive
    start = content.index(b"PK\x01\x02")
    for place in [*range(start, start + 130), *range(len(content) - 22, len(content))]:
        for bit in 1, 64:
            changed = content[:place] + bytes([content[place] ^ bit]) + content[place + 1 :]
            if (library := load(file, changed)) is not None:
                assert_same(library, expected)


@settings(max_examples=150)
@given(edits=EDITS, member=st.integers(0, 8))
def test_a_damaged_array_with_a_good_checksum(archive, edits, member):
    file, content, _ = archive
    rebuilt = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(rebuilt, "w") as new:
        for index, name in enumerate(names := old.namelist()):
            new.writestr(name, damage(old.read(name), edits if index == member % len(names) else []))
    load(file, rebuilt.getvalue())


def plain_row(line):
    """The nine finite numbers of a line that is beyond doubt a row, with a unit quaternion; else None."""
    if re.fullmatch(rb"-?\d+(\.\d+)?(,-?\d+(\.\d+)?){8}", line):
        row = torch.tensor([float(cell) for cell in line.split(b",")])
        return row if row.isfinite().all() and abs(row[3:7].norm() - 1) < 1e-6 else None


@settings(max_examples=400)
@given(edits=EDITS, place=st.integers(1, 5), header=st.booleans())
def test_a_damaged_table(tmp_path, edits, place, header):
    """Damage to one row is reported at its line, or leaves the other rows as they are.

    The first row is spared, as damage can make a title or a header of it.
    """
    lines = text([HEADER] * header + ROWS * 2).encode().splitlines(keepends=True)
    damaged = damage(lines[header + place].rstrip(), edits)
    lines[header + place] = damaged + b"\n"
    (file := tmp_path / "clip.csv").write_bytes(b"".join(lines))
    expected, row = torch.tensor(VALUES * 2), plain_row(damaged)
    try:
        found = table_of(MotionLibrary.load(file, source_fps=30, quat_order="wxyz"))
    except ValueError as error:
        message = str(error)
    else:
        assert torch.equal(found[:place], expected[:place])
        assert torch.equal(found[len(found) - (5 - place) :], expected[place + 1 :])
        assert row is None or (len(found) == 6 and torch.equal(found[place], row))
        return
    assert row is None
    if named := re.match(r", line (\d+)", message.removeprefix(str(file))):
        assert 0 < int(named[1]) - header - place <= len(lines[header + place].splitlines())
    else:
        start = len(b"".join(lines[: header + place]))
        assert 0 <= int(re.search(r"damaged at byte (\d+)", message)[1]) - start <= len(damaged)


@settings(max_examples=400)
@given(edits=EDITS, form=st.sampled_from(list(FORMS.values())))
def test_any_form_of_table_with_damage_anywhere(tmp_path, edits, form):
    content = damage(form if isinstance(form, bytes) else form.encode(), edits)
    if (library := load(tmp_path / "clip.csv", content, source_fps=30, quat_order="wxyz")) is not None:
        length = library.fields["root_quat"].norm(dim=1)
        torch.testing.assert_close(length, torch.ones_like(length), rtol=0, atol=0.02)


@settings(max_examples=400)
@given(edits=EDITS, form=st.sampled_from(list(test_bvh.FORMS.values())))
def test_a_damaged_bvh(tmp_path, edits, form):
    content = damage(form if isinstance(form, bytes) else form.encode(), edits)
    if (library := load(tmp_path / "clip.bvh", content)) is not None:
        assert library.fields["local_quat_wxyz"].shape == (3, len(library.metadata["parents"]), 4)


LAYOUTS = gmr(2), {"a": gmr(1), "b": gmr(2)}, mimickit(2), poselib()


@pytest.mark.parametrize("name", PICKLERS)
@settings(max_examples=100)
@given(edits=EDITS, layout=st.integers(0, len(LAYOUTS) - 1))
def test_a_damaged_pickle(tmp_path, name, edits, layout):
    content = written(PICKLERS[name], LAYOUTS[layout])
    library = load(tmp_path / name, damage(content, edits), quat_order="xyzw")
    if library is not None and name in (
        "zlib.pkl",
        "gzip.pkl",
        "bz2.pkl",
        "xz.pkl",
        "torch.pt",
        "torch4.motion",
    ):
        assert_same(library, load(tmp_path / name, content, quat_order="xyzw"))


@settings(max_examples=200)
@given(edits=EDITS, record=st.sampled_from(["data.pkl", "data.pkl", "data/0", "byteorder"]))
def test_a_damaged_torch_record_with_a_good_checksum(tmp_path, edits, record):
    content, rebuilt = written(torch.save, {"fps": 30, "x": torch.ones(4, 3)[:, 1:]}), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(rebuilt, "w") as new:
        for name in old.namelist():
            new.writestr(name, damage(old.read(name), edits if name.endswith(record) else []))
    load(tmp_path / "clip.pt", rebuilt.getvalue())
