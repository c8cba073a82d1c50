"""Files that hold the same thing in another form give the same samples, or a refusal that names the cause."""

import tarfile

import numpy as np
import pytest
import tifffile
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.formats.meanings.conversion import between_units
from hvdtrain.formats.meanings.matching import Liberties, lining_to
from hvdtrain.formats.meanings.meaning import Axis, Meaning
from tests.helpers.grids import atmosphere, in_celsius, save, save_map, save_scan
from tests.helpers.views import everything, splits_of

WINDOWS = {"x": ["t", "p"], "y": "t", "time": {"history": 2, "static": "height"}}
ROWS = {"x": "t", "y": "p"}

SAME_DATA = {
    "north first": lambda data: data.isel(lat=slice(None, None, -1)),
    "levels reversed": lambda data: data.isel(level=[1, 0]),
    "lon before lat": lambda data: data.transpose("time", "level", "lon", "lat"),
    "levels last": lambda data: data.transpose("time", "lat", "lon", "level"),
    "Celsius": in_celsius,
    "pascals": lambda data: data.assign(p=(data.p * 100).assign_attrs(units="Pa")),
    "height in feet": lambda data: data.assign(height=(data.height / 0.3048).assign_attrs(units="ft")),
    "levels in pascals": lambda data: data.assign_coords(level=("level", [5e4, 8.5e4], {"units": "Pa"})).isel(
        level=[1, 0]
    ),
    "from 180 west": lambda data: data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon"),
    "longer names": lambda data: data.rename(lat="latitude", lon="longitude", level="plev").transpose(
        ..., "latitude"
    ),
    "float32 coordinates": lambda data: data.assign_coords(lat=data.lat.astype("f4")).isel(lat=[3, 2, 1, 0]),
    "a further level": lambda data: data.reindex(level=[300, 500, 850], fill_value=1),
}
OTHER_DATA = {
    '"level" at 500, 700': lambda data: data.assign_coords(level=[500, 700]),
    '"level" at 500 hPa': lambda data: data.isel(level=[0]),
    '"lat" at -29.1': lambda data: data.assign_coords(lat=data.lat + 1),
    "the units m": lambda data: data.assign(t=data.t.assign_attrs(units="m")),
    "the units degC": lambda data: data.assign(t=data.t.assign_attrs(units="degC", long_name="anomaly")),
    "the noleap calendar": lambda data: data.convert_calendar("noleap"),
    r"the axes \(lat, time": lambda data: (
        data.isel(time=slice(4)).transpose("lat", "time", ...).drop_vars(["height", "area"])
    ),
}


def described(train, **data):
    splits = splits_of(train, **data)
    samples = everything(splits.training_samples())
    return samples, splits.schema


def assert_same(found, wanted):
    for key in found:
        np.testing.assert_allclose(found[key], wanted[key], rtol=1e-6, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("change", SAME_DATA)
@pytest.mark.parametrize(("data", "ending"), [(ROWS, ".cdf"), (WINDOWS, ".nc"), (WINDOWS, ".zarr")])
def test_another_form_is_lined_up_in_training_and_in_predicting(tmp_path, change, data, ending):
    whole = atmosphere()
    wanted, schema = described(save(whole, tmp_path / f"whole{ending}"), **data)
    other = save(SAME_DATA[change](whole), tmp_path / f"other{ending}")
    assert_same(
        everything(splits_of(None, test=other, schema=schema, targets=False, **data).dataset("test")), wanted
    )

    early = save(whole.isel(time=slice(5)), tmp_path / f"early{ending}")
    late = save(SAME_DATA[change](whole.isel(time=slice(5, None))), tmp_path / f"late{ending}")
    assert_same(described([early, late], **data)[0], wanted)
    if change == "Celsius":
        assert "; 1 turned or converted" in splits_of([early, late], **data).training_samples().summary


@pytest.mark.parametrize("cause", OTHER_DATA)
def test_other_data_is_refused_with_the_cause(tmp_path, cause):
    splits = splits_of(
        save(atmosphere(), tmp_path / "a.nc"),
        valid=save(OTHER_DATA[cause](atmosphere()), tmp_path / "b.nc"),
        **ROWS,
    )
    splits.training_samples()
    with pytest.raises(InputError, match=rf"data.valid: .*b.nc has {cause}.*, but the training data has"):
        splits.dataset("valid")


def test_another_place_needs_leave_unless_the_training_data_lay_in_several(tmp_path):
    here = atmosphere()
    paths = [save(here.assign_coords(lat=here.lat + shift), tmp_path / f"{shift}.nc") for shift in (0, 1)]
    south_last = save(here.assign_coords(lat=here.lat + 2).isel(lat=[3, 2, 1, 0]), tmp_path / "c.nc")
    coarse = save(here.assign_coords(lat=here.lat * 1.4), tmp_path / "d.nc")
    for train, leave in ((paths, []), (paths[0], ["place"])):
        schema = described(train, **ROWS)[1]
        found = splits_of(None, test=south_last, schema=schema, may_differ=leave, **ROWS).dataset("test")
        np.testing.assert_array_equal(everything(found)["x"], here.t)
        with pytest.raises(InputError, match=r'steps of 42.3 .*along "lat".*may_differ: \[spacing\]'):
            splits_of(None, test=coarse, schema=schema, may_differ=leave, **ROWS).dataset("test")
    with pytest.raises(InputError, match="one grid"):  # A window would reach across them.
        described(paths, **WINDOWS)


def test_a_target_is_turned_like_its_input_and_a_constant_field_is_repeated(tmp_path):
    data = atmosphere()
    stored = data.assign(p=data.p.transpose("time", "lon", "lat"), height=data.height.T)
    found, _ = described(save(stored, tmp_path / "a.nc"), x=["sun", "height"], y="p")
    np.testing.assert_array_equal(found["y"], data.p)
    np.testing.assert_array_equal(found["x#1"], [data.height] * 12)
    with pytest.raises(InputError, match="axis of the samples first"):
        described(
            save(data.isel(time=slice(4)).assign(p=lambda own: own.p.T), tmp_path / "b.nc"), x="sun", y="p"
        )


def test_a_static_file_is_cut_to_the_grid_and_turned(tmp_path):
    data = atmosphere()
    world = save(data[["height"]].isel(lat=[3, 2, 1, 0]).expand_dims(time=1), tmp_path / "world.nc")
    region = save(data[["p"]].isel(lat=[1, 2]), tmp_path / "region.nc")
    time = {"history": 1, "static": "height", "static_file": str(world)}
    np.testing.assert_array_equal(
        described(region, x="p", y="p", time=time)[0]["x"][0, 0, ..., 1], data.height[1:3]
    )
    save(data[["height"]].assign_coords(lat=data.lat + 5), world)
    with pytest.raises(InputError, match=r'data.time.static: "height" in .*world.nc has "lat"'):
        described(region, x="p", y="p", time=time)


@pytest.mark.parametrize("ending", [".nc", ".cdf", ".zarr"])
def test_stations_go_by_their_names_and_a_curved_grid_by_its_latitudes(tmp_path, ending):
    values = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
    rows, columns = np.mgrid[:4, :5]
    where = {
        "name": ("station", ["Oslo", "Bodø", "Ås"]),
        "XLAT": (("j", "i"), 50.0 + rows + 0.1 * columns, {"units": "degree_north"}),
    }
    data = xr.Dataset({"x": (("sample", "station", "j", "i"), values)}, where)
    paths = [
        save(own, tmp_path / f"{n}{ending}") for n, own in enumerate([data, data.isel(station=[2, 0, 1])])
    ]
    paths.append(save(data.isel(j=slice(None, None, -1)), tmp_path / f"2{ending}"))
    np.testing.assert_array_equal(described(paths, y="x")[0]["x"], np.concatenate([values] * 3))


def test_one_level_in_each_file_and_differences_of_temperature(tmp_path):
    data = atmosphere()
    paths = [save(data.isel(level=level), tmp_path / f"{level}.nc") for level in (0, 1)]
    with pytest.raises(InputError, match=r'1.nc has "level" at 850 hPa, but .*0.nc has "level" at 500 hPa'):
        described(paths, x="t", y="t")
    changes = [
        data.t.assign_attrs(units=units, units_metadata="temperature: difference") for units in ("K", "degC")
    ]
    paths = [save(own.to_dataset(), tmp_path / f"change{n}.nc") for n, own in enumerate(changes)]
    np.testing.assert_array_equal(described(paths, x="t", y="t")[0]["x"], np.concatenate([data.t] * 2))


def test_dates_as_an_input_count_from_one_day(tmp_path):
    data = atmosphere()
    paths = [
        save(data.isel(time=rows), tmp_path / f"{rows.start}.nc") for rows in (slice(0, 5), slice(5, 12))
    ]
    np.testing.assert_array_equal(described(paths, x="time", y="p")[0]["x"], np.arange(12) * 6)


def test_a_transform_does_not_get_other_wavelengths_for_the_trained_ones(tmp_path):
    paths = [
        save(xr.Dataset({"x": (("sample", "nm"), [own])}, {"nm": own}), tmp_path / f"{len(own)}.nc")
        for own in ([500, 600, 700], [400, 500, 600, 700], [1500, 1600])
    ]
    data = {"y": "x", "transform": lambda sample, rng, training: sample}
    assert described(paths[:2], **data)[0]["x"].tolist() == [[500, 600, 700]] * 2
    with pytest.raises(InputError, match='"nm" at 1500, 1600'):
        described(paths, **data)


def test_a_first_file_without_units_does_not_hide_that_others_differ(tmp_path):
    data = atmosphere()
    forms = [data.drop_attrs(), data, in_celsius(data)]
    found = described([save(own, tmp_path / f"{number}.nc") for number, own in enumerate(forms)], **ROWS)[0]
    np.testing.assert_allclose(found["x"], np.concatenate([data.t] * 3), rtol=1e-6)


def test_wrfs_latitudes_tell_its_domain_and_a_hindcasts_dates_nothing(tmp_path):
    def domain(south, year):
        lat = np.broadcast_to(south + np.arange(3.0)[:, None], (2, 3, 4))
        axes, dates = (
            ("Time", "south_north", "west_east"),
            ("day", [0, 1], {"units": f"days since {year}-01-01"}),
        )
        data = xr.Dataset(
            {"x": (("Time", "day", *axes[1:]), np.ones((2, 2, 3, 4)))}, {"XLAT": (axes, lat), "day": dates}
        )
        return save(data, tmp_path / f"{year}.cdf")

    schema = described([domain(40, 2001), domain(40, 2002)], y="x")[1]
    with pytest.raises(InputError, match='"south_north" at -20, -19, -18'):
        splits_of(None, test=domain(-20, 2003), schema=schema, y="x").dataset("test")


def test_sequences_of_several_lengths_are_not_cut_to_the_first(tmp_path):
    for length in (3, 5):
        save(
            xr.Dataset({"x": ("gate", np.ones(length)), "y": 1.0}, {"gate": np.arange(length)}),
            tmp_path / f"{length}.nc",
        )
    assert list(map(len, described(tmp_path, per_file=True, pad=0)[0]["x"])) == [3, 5]


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_scans_and_masks_of_any_orientation_are_one_body(tmp_path, listed, ending):
    body = np.random.default_rng(0).normal(size=(6, 5, 4)).astype("f4")
    for number, codes in enumerate([("RAS", "LAS"), ("LPS", "LPS"), ("PIL", "SRA")]):
        save_scan(tmp_path / f"scans/{number}_image{ending}", body, codes[0])
        save_scan(tmp_path / f"scans/{number}_mask{ending}", (body > 0).astype("u1"), codes[1])
    lines = (f"scans/{number}_image{ending},scans/{number}_mask{ending}\n" for number in range(3))
    (tmp_path / "list.csv").write_text("image,mask\n" + "".join(lines))
    train, data = (
        (tmp_path / "list.csv", {"paths": ["image", "mask"]}) if listed else (tmp_path / "scans", {})
    )
    found = described(train, x="image", y="mask", **data)[0]
    np.testing.assert_array_equal(found["x"][..., 0], [body] * 3)
    np.testing.assert_array_equal(found["y"], [body > 0] * 3)
    patches = described(train, x="image", y="mask", patch={"size": [3, 3, 3]}, **data)[0]
    np.testing.assert_array_equal(patches["y"], patches["x"][..., 0] > 0)
    sums = np.sort(patches["x"].reshape(3, 8, -1)[..., 1])
    np.testing.assert_array_equal(sums, [np.sort(body[np.ix_([0, 3], [0, 2], [1, 2])].ravel())] * 3)


def test_scans_in_shards_are_turned_like_loose_ones(tmp_path):
    bodies = [np.random.default_rng(0).normal(size=(size, 5, 4)).astype("f4") for size in (6, 7)]
    for shard, codes in {"a": ["RAS", "PIL"], "b": ["SLP", "LAS"]}.items():
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number, body in enumerate(bodies):
                for word, own in (("image", codes[number]), ("mask", codes[1 - number])):
                    save_scan(tmp_path / "scan.nii.gz", body, own)
                    archive.add(tmp_path / "scan.nii.gz", f"{number}.{word}.nii.gz")
    found = described(tmp_path / "*.tar", x="image.nii.gz", y="mask.nii.gz", pad=0)[0]
    for x, y, body in zip(found["x"], found["y"], bodies * 2, strict=True):
        np.testing.assert_array_equal([x[..., 0], y], [body] * 2)


def test_scans_of_another_spacing_are_refused_unless_that_may_differ(tmp_path):
    for name, size in (("a", 0.8), ("b", 0.81), ("c", 1.5)):
        save_scan(tmp_path / f"one/{name}.nii", np.ones((3, 3, 3), "f4"), spacing=[size] * 3)
    with pytest.raises(
        InputError, match=r"c.nii has steps of 1.5 mm along \"left-right\", but .*a.nii has steps of 0.8"
    ):
        described(tmp_path)
    assert len(described(tmp_path, may_differ="spacing")[0]["x"]) == 3


def test_maps_go_by_their_bands_names_and_their_direction(tmp_path):
    scene = np.random.default_rng(0).random((4, 5, 5), "f4")
    names, order = np.array(["blue", "green", "red", "nir", "swir"]), [2, 1, 0, 4, 3]
    save_map(tmp_path / "images/0.tif", scene, bands=names)
    save_map(
        tmp_path / "images/1.tif", scene[..., order], (600_000, 4_100_000), bands=names[order], south_up=True
    )
    save_map(tmp_path / "heights/0.tif", scene[..., 0], south_up=True)
    save_map(tmp_path / "heights/1.tif", scene[..., 0], (600_000, 4_100_000))
    found = described(tmp_path, x="images", y="heights")[0]
    np.testing.assert_array_equal(found["x"], [scene] * 2)
    np.testing.assert_array_equal(found["y"], [scene[..., 0]] * 2)
    save_map(tmp_path / "heights/1.tif", scene[..., 0], (600_010, 4_100_000))
    with pytest.raises(InputError, match=r"images/1.tif and .*heights/1.tif differ"):
        described(tmp_path, x="images", y="heights")
    save_map(tmp_path / "heights/1.tif", scene[..., 0], (600_000, 4_100_000))
    save_map(tmp_path / "images/2.tif", scene, pixel=30.0, bands=names)
    save_map(tmp_path / "heights/2.tif", scene[..., 0], pixel=30.0)
    with pytest.raises(InputError, match=r"2.tif has steps of 30 along"):
        described(tmp_path, x="images", y="heights")


def test_a_map_whose_gaps_are_stated_beside_it_is_refused(tmp_path):
    save_map(tmp_path / "a.tif", np.full((3, 3), -9999, "f4"))
    notes = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    (tmp_path / "a.tif.aux.xml").write_text(notes.format("<Histograms/><Offset>0</Offset>"))
    assert described(tmp_path)[0]["x"].shape == (1, 3, 3, 1)
    (tmp_path / "a.tif.aux.xml").write_text(notes.format("<NoDataValue>-9999</NoDataValue>"))
    with pytest.raises(InputError, match=r"a.tif: a .aux.xml"):
        described(tmp_path, missing="mean")


def test_it_is_also_refused_where_only_pillow_can_read_the_map(tmp_path, monkeypatch):
    def fail(*arguments):
        raise ValueError("tifffile cannot parse it")

    monkeypatch.setattr("hvdtrain.formats.images.tiff.open_stack", fail)
    save_map(tmp_path / "a.tif", np.full((3, 3), -9999, "f4"))
    assert described(tmp_path)[0]["x"].shape == (1, 3, 3, 1)
    (tmp_path / "a.tif.aux.xml").write_text("<NoDataValue>-9999</NoDataValue>")
    with pytest.raises(InputError, match=r"a.tif: a .aux.xml"):
        described(tmp_path)


@pytest.mark.parametrize("before", [None, "<Histograms/>"])
def test_a_side_file_that_comes_or_changes_after_a_map_was_indexed_is_seen(tmp_path, before):
    save_map(tmp_path / "a.tif", np.full((3, 3), -9999, "f4"))
    notes = tmp_path / "a.tif.aux.xml"
    if before:
        notes.write_text(before)
    described(tmp_path)
    notes.write_text("<NoDataValue>-9999</NoDataValue>")
    with pytest.raises(InputError, match=r"a.tif: a .aux.xml"):
        described(tmp_path)


def test_a_microscopes_channels_go_by_their_names(tmp_path):
    cells = np.random.default_rng(0).integers(0, 999, (3, 2, 5, 6), "u2")
    for number, order in enumerate([[0, 1], [1, 0]]):
        metadata = {"axes": "ZCYX", "Channel": {"Name": [["DAPI", "GFP"][own] for own in order]}}
        tifffile.imwrite(
            tmp_path / f"{number}.ome.tif", cells[:, order], metadata=metadata, photometric="minisblack"
        )
    np.testing.assert_array_equal(described(tmp_path)[0]["x"], [np.moveaxis(cells, 1, -1)] * 2)


def test_a_run_of_an_earlier_release_reads_its_files_as_they_are_stored(tmp_path):
    data = atmosphere()
    paths = [save(data, tmp_path / "a.nc"), save(in_celsius(data).isel(level=[1, 0]), tmp_path / "b.nc")]
    with pytest.warns(UserWarning, match="a new run would line it up"):
        found = described(paths, schema={"rules": 2}, **ROWS)[0]
    np.testing.assert_array_equal(found["x"][12:], in_celsius(data).t[:, ::-1])


@pytest.mark.parametrize(
    ("own", "wanted", "one_is"),
    [
        ("m s**-1", "m/s", 1),
        ("km/h", "m s-1", 1 / 3.6),
        ("degrees Celsius", "kelvin", 274.15),
        ("°F", "degC", -31 / 1.8),
        ("mb", "Pa", 100),
        ("%", "(0 - 1)", 0.01),
        ("g kg-1", "kg kg**-1", 0.001),
        ("mm/day", "m s-1", 1e-3 / 86400),
        ("psu", "PSU", 1),
        ("kg/(m2 s)", "kg m⁻² s⁻¹", 1),
        ("g/kg", "1", 0.001),
        ("dB", "1", None),
        ("mol mol-1", "kg kg-1", None),
        ("ppm", "kg/kg", None),
        ("kg m-2 s-1", "mm/day", None),
        ("C", "K", None),
        ("m of water equivalent", "m", None),
    ],
)
def test_units(own, wanted, one_is):
    conversion = between_units(own, wanted)
    assert (conversion and conversion(1.0)) == (one_is and pytest.approx(one_is))


@given(st.permutations(range(3)), st.tuples(*(st.permutations(range(size)) for size in (2, 3, 3))))
def test_any_order_of_axes_and_coordinates_is_undone(order, picks):
    wanted = Meaning(
        [Axis(len(own), name, values=sorted(own)) for name, own in zip("abc", picks, strict=True)]
    )
    values = np.arange(18).reshape(2, 3, 3)
    stored = values[np.ix_(*picks)].transpose(order)
    own = Meaning([Axis(len(picks[axis]), "abc"[axis], values=list(picks[axis])) for axis in order])
    lining = lining_to(own, wanted, Liberties())
    np.testing.assert_array_equal(lining.moved(stored[None])[0], values)
    np.testing.assert_array_equal(lining.moved_back(values), stored)
