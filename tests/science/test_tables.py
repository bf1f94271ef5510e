import csv
import io
import re

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.data.opening import open_source
from edm_jax.data.source import Options
from edm_jax.main import main
from edm_jax.models.building import initialised
from edm_jax.settings.data import training_data
from edm_jax.settings.models import outline_model
from tests.helpers import normal, tiny_config, write_images

EXPECTED = [[1.5, 1250], [-0.25, np.nan], [3e-4, 17]]


@pytest.mark.parametrize(
    "text",
    [
        "Size,Mass (kg)\n1.5,1250\n-0.25,\n3e-4,17\n",
        '\ufeffSize,Mass (kg)\r\n1.5,"1,250"\r\n\r\n-0.25,#N/A\r\n,\r\n3.00E-04,17',
        "sep=;\nMy survey;\nSize;Mass (kg);;\n1,5;1.250;;\n−0,25;NA;;\n0,0003;17;;\n",
        "# From 2020, by A. N. Other\n\nSize\t Mass (kg) \n1.5\t1 250\n-.25\tnan\n0.0003\t17\n",
        ",Size,Day,Mass (kg)\n0,1.5,2020-01-01,1250\n1,-0.25,2020-01-02\n2,3e-4,2020-01-03,17\n",
        "Day,Size,Mass (kg)\n-,m,-\n01.01.2020,1.5,1250\n02.01.2020,-0.25,\n03.01.2020,3e-4,17\nTotal:,1.25,1267\n",
        "Size,Mass (kg),tags\n1.5,1250,a;b\n-0.25,,b;c\n3e-4,17,a;c\n",
        "Results for 2020,\nSize,Mass (kg)\n1.5,1250\n-0.25,\n3e-4,17\n",
    ],
)
def test_a_table_reads_alike_however_a_spreadsheet_saved_it(text, tmp_path):
    (tmp_path / "Table.CSV").write_bytes(text.encode())
    dataset = edm.read_dataset(tmp_path / "Table.CSV")
    np.testing.assert_array_equal(dataset.take(range(len(dataset)))["image"], np.float32(EXPECTED))
    assert [name for name, _ in dataset.space.channels] == ["Size", "Mass (kg)"]
    assert ("Day" in dataset.remarks) == ("Day" in text)


@pytest.mark.parametrize("header", ["0,1\n", "2019,2020\n", ""])
def test_a_header_of_numbers_is_no_example(header, tmp_path):
    (tmp_path / "t.csv").write_text(f"{header}1,2\n#N/A,4\n")
    np.testing.assert_equal(edm.read_dataset(tmp_path / "t.csv").images, [[1, 2], [np.nan, 4]])


def test_columns_are_chosen_and_give_classes_and_conditions(tmp_path):
    (tmp_path / "t.csv").write_text("id,Age in years,x,Class\n7,30,0.5,b\n8,40,1.5,a\n")
    dataset = training_data(tiny_config(tmp_path / "t.csv", {"data": {"variables": "X", "given": "age in years"}}))
    np.testing.assert_equal(dataset.take([0, 1]), {"image": [[0.5], [1.5]], "label": [1, 0], "condition": [[30], [40]]})


def test_identity_columns_are_keys_and_not_conditions(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        ",File Name,patientID,Station,acid,name,sex,Date,label\n"
        "5, b.png ,007,3,0.5,Ann,f,2020-01-02,\n"
        "4,a.png,008,4,1.5,Eve,f,2020-01-01, x \n"
    )
    source = open_source(path, Options(is_condition=True, key_names=("station",)))
    assert {name: cells.tolist() for name, cells in source.keys.items()} == {
        "index": ["5", "4"],
        "File Name": ["b.png", "a.png"],
        "patientID": ["007", "008"],
        "Station": ["3", "4"],
        "name": ["Ann", "Eve"],
        "Date": ["2020-01-02", "2020-01-01"],
    }
    assert source.metadata.channels == [("acid", "")] and list(source.label_cells) == ["", "x"]
    source = open_source(path, Options(variables=("patientID",), given=("acid",), is_condition=True))
    assert source.read(1).image.tolist() == [8] and source.conditions.keys["File Name"].tolist() == ["b.png", "a.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a,b\n1,2\n3,<5\n", "'<5' in the column 'b' of line 3"),
        (b"a,b\n1,2\n3,4\nn.d.,6\n", "'n.d.' in the column 'a' of line 4"),
        (b"a;b\n1,5;2\n3.5;4\n", "'3.5' in the column 'a' of line 3.*decimal mark ','"),
        (b"a,b\n1,2\n3,4\n5,6,7\n", "Line 4 .* has more cells"),
        (b"a\n1,5\n3,25\n", "Line 2 .* has more cells than the header"),
        (b"Wave,3\n\na,b\n1,2\n", "Line 1 .* may be a header or data: 'Wave, 3'"),
        (b"a,a\n1,2\n", "two columns called 'a'"),
        (b"a,b\n", "has no rows of data"),
        ("a,é\n1,2\n".encode("latin-1"), "a table in UTF-8"),
        (b"a;b\n1,5;0.25\n2,5;0.75\n", "'0.25' in the column 'b' of line 2.*decimal mark ','"),
        (b"a;b\n7.412;1\n8.125;2\n", "'7.412' in the column 'a' of line 2.*append a 0"),
        (b"a\tb\n7,412\t1\n8,125\t2\n", "'7,412' in the column 'a' of line 2.*append a 0"),
        (b"a,b\n1,2\n3,4 5\n", "'4 5' in the column 'b' of line 3"),
        (b'a,b\n"two\nlines",1\n\n# A comment\nx,?!\n', "'..' in the column 'b' of line 6"),
        (b"a,mass\n1,5 kg\n2,\n3,7.5 kg\n", "'5 kg' in the column 'mass' of line 2.*move any unit to the header"),
        (b"a,price\n1,$5\n2,$7\n", "'.5' in the column 'price' of line 2"),
        (b"a,share\n1,5%\n2,7%\n", "'5%' in the column 'share' of line 2"),
        (b"mass\n5kg\n6\n", "'5kg' in the column 'mass' of line 2"),
        (b"x,a\nu,1\nv,2\nTotal,70\n", "'Total' in the column 'x' of line 4.*not the sum or the mean"),
        (b"400.5,402.7\n0.1,0.2\n0.3,0.4\n", "Line 1 .* may be a header or data: '400.5, 402.7'.*data.variables"),
        (b"plot,2020\nu,2500\nv,900\n", "Line 1 .* may be a header or data"),
        (b"0,1\n1,0\n0,1\n", "Line 1 .* may be a header or data"),
        (b"a,label\n1,x\n2,NA\n", "'NA' in the column 'label' of line 3, so that row has no class"),
        pytest.param(b"a,b\n" + b"1,x\n" * 300 + b'2,"y\n3,z\n', "quote in line 302 is not closed", id="quote"),
    ],
)
def test_what_cannot_be_read_is_named(text, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(text)
    with pytest.raises(edm.UserError, match=message):
        edm.read_dataset(tmp_path / "t.csv")


def read_table(directory, text, **options):
    (directory / "t.csv").write_text(text)
    return edm.read_dataset(directory / "t.csv", **options)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("sample,400,410\ns1,0.5,0.25\ns2,0.75,1.5\n", ["400", "410"]),
        ("Spectra\n,410.5,400.5\ns1,0.5,0.25\ns2,0.75,1.5\n", ["410.5", "400.5"]),
        ("height,2020\n0.5,0.25\n0.75,1.5\n", ["height", "2020"]),
        ("country,2020,area\nFR,0.5,0.25\nDE,0.75,1.5\n", ["2020", "area"]),
        ("1990,2000\n0.5,0.25\n0.75,1.5\n", ["1990", "2000"]),
        ("400nm,410nm\n0.5,0.25\n0.75,1.5\n", ["400nm", "410nm"]),
    ],
)
def test_a_header_with_numbers_is_the_header(text, names, tmp_path):
    dataset = read_table(tmp_path, text)
    assert dataset.images.tolist() == [[0.5, 0.25], [0.75, 1.5]]
    assert [name for name, _ in dataset.space.channels] == names


def test_wavelengths_are_the_header_of_counts_of_their_size(tmp_path):
    assert read_table(tmp_path, "sample,400,410\ns1,395,420\ns2,405,390\n").images.tolist() == [[395, 420], [405, 390]]


def test_variables_decide_an_uncertain_header(tmp_path):
    dataset = read_table(tmp_path, "400.5,402.7\n1,2\n3,4\n", variables=["402.7"])
    assert dataset.images.tolist() == [[2], [4]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n7.412;0.125\n8.500;0.250\n", [[7.412, 0.125], [8.5, 0.25]]),
        ("a\tb\n7,412\t0,125\n8,500\t0,250\n", [[7.412, 0.125], [8.5, 0.25]]),
        ("a;b\n7.412;0,125\n8.500;0,250\n", [[7412, 0.125], [8500, 0.25]]),
        ("a;b\n7,412;1\n8,500;2\n", [[7.412, 1], [8.5, 2]]),
        ("a;b\n7.4120;1\n8.500;2\n", [[7.412, 1], [8.5, 2]]),
        ('a,b\n"7,412",1\n"8,500",2\n', [[7412, 1], [8500, 2]]),
        ('a,note\n7.412,"1,5"\n8.500,x\n1.000,y\n', [[7.412], [8.5], [1]]),
    ],
)
def test_a_file_has_one_decimal_mark(text, expected, tmp_path):
    assert read_table(tmp_path, text, variables=["a", "b"][: len(expected[0])]).images.tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,rating\n1,good\n3,poor\n2,average\n", [1, 3, 2]),
        ("rating,x\ngood,1\npoor,3\naverage,7\n", [1, 3, 7]),
        ("method,x\nmean,1\nmax,3\nmean,2\n", [1, 3, 2]),
        ("name,x\nu,1\nv,1\nw,2\nTotal,4\nAverage,1.33\n", [1, 1, 2]),
        ("name,x\nu,NA\nv,1\nw,2\n", [np.nan, 1, 2]),
    ],
)
def test_only_summaries_and_units_are_dropped(text, expected, tmp_path):
    np.testing.assert_equal(read_table(tmp_path, text).images[:, 0], expected)


@pytest.mark.parametrize("text", ["a,b\n0,1\n5,3\n", "0.0,1.0\n5.0,3.0\n"])
def test_a_first_row_that_counts_up_may_be_data(text, tmp_path):
    assert read_table(tmp_path, text).images.tolist() == [[0, 1], [5, 3]]


@pytest.mark.parametrize("seed", range(24))
def test_every_dialect_gives_the_exact_values(seed, tmp_path):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rng.integers(2, 400), 3)) * 10.0 ** rng.integers(-30, 30, 3)
    values[rng.random(values.shape) < 0.1 * (seed % 3)] = np.nan
    delimiter, mark = rng.choice(list(",;\t|")), rng.choice(list(".,"))
    rows = [["name", "a", "b", "c"]]
    for row in values.tolist():
        cells = [rng.choice(["", "NA", "#N/A", "null"]) if np.isnan(x) else repr(x).replace(".", mark) for x in row]
        # A row may lack its last cell, or have one too many, if that is empty.
        cells = cells[: 3 - (not cells[-1])] + [""] * (rng.random() < 0.1)
        rows += [[rng.choice(["x", 'a "b"', "c,\nd"]), *cells]] + [[]] * (rng.random() < 0.1)
    with (tmp_path / "t.csv").open("w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))).writerows(
            rows
        )
    source = open_source(tmp_path / "t.csv", Options(variables=("a", "b", "c")))
    assert b"".join(source.read(row).image.tobytes() for row in range(len(source))) == values.tobytes()


@pytest.mark.parametrize("cell", ["NA", "#VALUE!", "null", "none", "Na"])
def test_tables_and_label_files_agree_on_missing_classes(cell, tmp_path):
    text = f'file_name, x, label\n000.png, 1, "big cat"\n001.png, 2, {cell}\n'
    (write_images(tmp_path, 2, classes=()) / "metadata.csv").write_text(text)
    for source in (tmp_path, tmp_path / "metadata.csv"):
        if cell in ("none", "Na"):
            assert set(edm.read_dataset(source).class_names) == {"big cat", cell}
        else:
            with pytest.raises(edm.UserError, match="no class"):
                edm.read_dataset(source)


@pytest.fixture(scope="module")
def patient_model(tmp_path_factory):
    """The directory of an untrained model, which samples a Gaussian with the columns' means and deviations."""
    directory, rng = tmp_path_factory.mktemp("patients"), np.random.default_rng(0)
    rows = [f"{rng.integers(20, 80)},{index % 2},{rng.normal(70, 9):.2f},{'ab'[index % 2]}\n" for index in range(64)]
    space = read_table(directory, "age,smoker,mass,label\n" + "".join(rows)).space
    initialised(outline_model(tiny_config("", {"sampler.steps": 4}), space)).save(directory / "model")
    return directory / "model"


@pytest.mark.slow
def test_generated_integer_columns_are_integers(patient_model, tmp_path):
    age, smoker, mass = edm.generate(edm.load(patient_model), range(64)).T
    assert set(smoker) == {0, 1} and (age % 1 == 0).all() and age.std() > 5 and (mass % 1 > 0).all()
    assert main(["--mode=sample", f"--model={patient_model}", f"--out={tmp_path}", "--seeds=0-63"]) == 0
    rows = list(csv.DictReader((tmp_path / "samples.csv").read_text().splitlines()))
    assert [int(row["age"]) for row in rows] == age.tolist() and {row["smoker"] for row in rows} == {"0", "1"}


@pytest.mark.slow
def test_filling_gaps_returns_every_input_cell(patient_model, tmp_path):
    text = (
        "Clinic 7\n;patient_id;mass;note;smoker;age;label\n"
        "0;007;NA;=1+1;;;b\n"
        '1;008;-71,50;"x; y";1;4,0e1;a\n'
        "2;009;80,123456789012;;?;33;a\n"
    )
    (tmp_path / "gaps.csv").write_text(text)
    flags = [f"--model={patient_model}", f"--images={tmp_path / 'gaps.csv'}", f"--out={tmp_path / 'out'}"]
    assert main(["--mode=inpaint", "--members=2", *flags]) == 0
    title, header, *rows = csv.reader(io.StringIO(text.replace("=", "'=")), delimiter=";")
    actual = list(csv.reader((tmp_path / "out/samples.csv").read_text().splitlines(), delimiter=";"))
    assert actual[:2] == [title, header]
    gap_patterns = {("0", "mass"): r"\d+,\d+", ("0", "smoker"): "[01]", ("0", "age"): r"\d+", ("2", "smoker"): "[01]"}
    for row, filled in zip([row for row in rows for _ in range(2)], actual[2:], strict=True):
        for name, cell, filled_cell in zip(header, row, filled, strict=True):
            assert re.fullmatch(gap_patterns.get((row[0], name), re.escape(cell)), filled_cell), (name, filled_cell)


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((50, 3), "", (3,)),
        ((3, 50), "cn", (3,)),
        ((50,), "w", (50, 1)),
        ((5, 50, 2), "", (50, 2)),
        ((5, 2, 50), "ncw", (50, 2)),
        ((5, 2, 8, 9, 10), "", (8, 9, 10, 2)),
        ((8, 9, 10, 5), "whdn", (10, 9, 8, 1)),
    ],
)
def test_arrays_of_any_rank_and_order(shape, axes, expected):
    assert edm.read_dataset(normal(*shape), axes=axes).shape == expected


@pytest.mark.parametrize("shape", [(3,), (2, 2, 2, 1)])
def test_other_ranks_have_a_frechet_distance(shape, tmp_path):
    np.save(tmp_path / "real.npy", real := normal(200, *shape))
    settings = {"data.axes": "ndhwc" if shape[1:] else "nc", "evaluate.reference": tmp_path / "real.npy"}
    score = edm.evaluate_images(real + 2, settings | {"evaluate": {"extractor": "pixels", "metrics": ()}})
    deviations = real.reshape(-1, shape[-1]).std(axis=0)
    assert score.value == pytest.approx(real[0].size * np.mean(deviations**-2), rel=1e-4)
