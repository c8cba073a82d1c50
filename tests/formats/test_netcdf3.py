"""NetCDF-3 against netCDF4, and what all NetCDF files share."""

import netCDF4
import numpy as np
import pytest

from hvdtrain.errors import InputError
from tests.helpers.boxes import check_boxes
from tests.helpers.reading import open_data, read_all

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
VALUES = np.random.default_rng(0).integers(0, 100, (70, 3, 5))


def write(path, kind, dtypes, has_records=True):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.title = "odd"
        for name, size in {"time": None if has_records else 70, "lat": 3, "lon": 5}.items():
            file.createDimension(name, size)
        file.createVariable("land", "i1", ("lat", "lon"))[:] = VALUES[0]
        for number, dtype in enumerate(dtypes):
            file.createVariable(f"v{number}", dtype, ("time", "lat", "lon"))[:] = VALUES + number
    return path


@pytest.mark.parametrize("kind", CLASSIC)
@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.parametrize("dtypes", [["i2"], ["i1", "f8", "i2", "f4", "i4"]])
def test_variables_have_netcdf4s_values(tmp_path, kind, has_records, dtypes):
    if kind == "NETCDF3_64BIT_DATA" and len(dtypes) > 1:
        dtypes = [*dtypes, "u1", "u2", "u4", "i8", "u8"]
    path = write(tmp_path / "a.nc", kind, dtypes, has_records)
    config = {"x": {f"v{number}": f"v{number}" for number in range(len(dtypes))}, "targets": False}
    with netCDF4.Dataset(path) as file:
        for key, values in read_all(path, **config).items():
            np.testing.assert_array_equal(values, file[key[2:]][:].data, strict=True)
    check_boxes(open_data(path, **config), count=3)
    content = path.read_bytes()
    for size in (len(content) - 4, 50):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"a.nc ends at byte"):
            open_data(path, **config)


def test_records_that_the_header_does_not_count(tmp_path):
    path = write(tmp_path / "a.nc", CLASSIC[0], ["i2", "i1"])
    path.write_bytes(b"CDF\x01\xff\xff\xff\xff" + path.read_bytes()[8:])
    np.testing.assert_array_equal(read_all(path, x="v1", targets=False)["x"], VALUES + 1)


@pytest.mark.parametrize("kind", [CLASSIC[2], "NETCDF4"])
def test_missing_values_become_nan_while_times_and_labels_stay_whole(tmp_path, kind):
    gappy = np.ma.masked_less(VALUES, 10)
    with netCDF4.Dataset(path := write(tmp_path / "a.nc", kind, []), "a") as file:
        axes = ("time", "lat", "lon")
        file.createVariable("time", "i8", ("time",), fill_value=-1).units = "ns since 2000-01-01"
        file["time"][:] = 2**60 + np.arange(70)
        file.createVariable("packed", "i2", axes, fill_value=-9).scale_factor = 0.5
        file.createVariable("marked", "i4", axes, fill_value=-9)
        file.createVariable("unmarked", "i2", axes)
        file.createVariable("limited", "f4", axes).valid_max = np.float32(90)
        file.createVariable("labels", "i4", axes)[:] = VALUES
        for name in ("packed", "marked", "unmarked", "limited"):
            file[name][:] = gappy
        file.createVariable("unwritten", "f4", axes)[67:70] = VALUES[:3]
        expected = {name: found[:] for name, found in file.variables.items() if name != "land"}
    config = {"x": {name: name for name in expected}, "targets": False, "missing": "mask"}
    for key, values in read_all(path, **config).items():
        if key in ("x.time", "x.labels"):
            np.testing.assert_array_equal(values, expected[key[2:]].data, strict=True)
        else:
            np.testing.assert_array_equal(values, expected[key[2:]].astype("f8").filled(np.nan))
    origin = open_data(path, **config).origin
    assert (origin.axes["x.time"], origin.axes["x.packed"]) == (["time"], list(axes))
    assert origin.time_units(0, "x.time") == ("ns since 2000-01-01", "standard")
    with pytest.raises(InputError, match=r'no \w+ "lat"'):
        open_data(path, x="lat", targets=False)
