"""HDF5, NetCDF, .npy, .npz, IDX, TFRecord and images."""

import errno
import fcntl
import gzip
import shutil
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import psutil
import pytest
from PIL import Image

from hvdtrain import retries
from hvdtrain.data.cache import Cache
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.files import index
from hvdtrain.errors import InputError, RunError
from hvdtrain.formats.arrays import hdf5_arrays
from hvdtrain.formats.records.record_framing import frame
from hvdtrain.formats.storage import handles, streams
from tests.data.test_order import feed_of
from tests.helpers.reading import open_data, read_all
from tests.helpers.toy import write_shards

X = np.random.default_rng(0).integers(0, 30000, (300, 4, 7))
Y = np.arange(300)


def write_hdf5(path, x=X, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)
        file["y"] = np.arange(len(x))
    return path


def one_epoch(dataset, batch=32, **config):
    feed = feed_of(dataset, BatchShare(batch), **config)
    batches = feed.batches(0, 0)
    return (next(batches) for _ in range(feed.order.steps_per_epoch))


@pytest.mark.parametrize("dtype", [">f4", ">i2", "uint16", "<f8"])
@pytest.mark.parametrize("order", "CF")
def test_byte_order_and_memory_order_do_not_change_the_values(tmp_path, dtype, order):
    x = np.array(X, dtype, order=order)
    np.save(tmp_path / "a_x.npy", x)
    np.save(tmp_path / "a_y.npy", Y)
    np.savez(tmp_path / "b.npz", x=x, y=Y)
    np.savez_compressed(tmp_path / "c.npz", x=x, y=Y)
    write_hdf5(tmp_path / "d.h5", x)
    write_hdf5(tmp_path / "e.h5", x, chunks=(64, 3, 4), compression="gzip", shuffle=True)
    found = read_all(tmp_path)
    assert found["x"].dtype == np.dtype(dtype).newbyteorder("=")
    np.testing.assert_array_equal(found["x"], np.tile(X, (5, 1, 1)))
    np.testing.assert_array_equal(found["y"], np.tile(Y, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"compression": "lzf"},
        hdf5plugin.Blosc(),
        hdf5plugin.Zstd(),
        {"fletcher32": True},
        {},
    ],
)
def test_each_chunk_is_decoded_about_once_per_shuffled_epoch(tmp_path, monkeypatch, options):
    x, decoded = np.tile(X, (20, 1, 1)), []
    dataset = open_data(write_hdf5(tmp_path / "a.h5", x, chunks=(64, 4, 7), **options))
    read, decode = hdf5_arrays.LibraryArray.read, hdf5_arrays.ChunkedArray._decode
    monkeypatch.setattr(
        hdf5_arrays.ChunkedArray,
        "_decode",
        lambda *given: decoded.append(given[2][0] // 64) or decode(*given),
    )
    monkeypatch.setattr(
        hdf5_arrays.LibraryArray,
        "read",
        lambda self, start, stop: (
            decoded.extend(range(start // 64, -(-stop // 64))) or read(self, start, stop)
        ),
    )
    for batch in one_epoch(dataset, window="300KB"):
        np.testing.assert_array_equal(batch["x"], x[batch["y"]])
    assert len(set(decoded)) == 94 and len(decoded) <= 1.1 * 94 and np.bincount(decoded).max() <= 3


def test_hdf5_needs_neither_locks_nor_a_writable_folder(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", chunks=True, compression="lzf")
    with path.open() as holder:
        fcntl.flock(
            holder, fcntl.LOCK_EX
        )  # Any attempt to lock now fails, as on a file system without locks.
        tmp_path.chmod(0o555)
        np.testing.assert_array_equal(read_all(path)["x"], X)
    assert [found.name for found in tmp_path.iterdir()] == ["a.h5"]


def test_groups_user_blocks_links_and_several_inputs(tmp_path):
    write_hdf5(tmp_path / "other.h5")
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["run/in/field"], file["w"], file["link"] = X + 1, Y / 2, h5py.ExternalLink("other.h5", "x")
        file.create_dataset("flag", data=Y % 2 == 0, chunks=(7,), compression="gzip")
    found = read_all(
        tmp_path / "a.mat",
        x=["run/in/field", "link"],
        y={"even": "flag"},
        weight="w",
        stage=str(tmp_path / "local"),
    )
    for key, expected in {"x#0": X + 1, "x#1": X, "y.even": Y % 2 == 0, "weight": Y / 2}.items():
        np.testing.assert_array_equal(found[key], expected)


def test_netcdf_is_unpacked_as_its_own_library_does_and_gaps_are_reported(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        packed = file.createVariable("x", "i2", ("time",), zlib=True, fill_value=-999)
        packed.scale_factor, packed.add_offset = 0.01, 273.0
        packed[:] = np.linspace(250, 300, 20)
        file.createVariable("y", "f4", ("time",))[:] = np.ma.masked_equal(np.arange(20), 13)
        file.createVariable("z", "f4", ("time",))[:] = np.arange(20)
        expected = packed[:]
    np.testing.assert_allclose(read_all(tmp_path, y="z")["x"], expected, rtol=1e-6)
    with pytest.raises(InputError, match=r'a.nc: "y" has a missing value .* in sample 13'):
        read_all(tmp_path)


def test_faults_of_hdf5_files_name_the_file_and_the_cause(tmp_path):
    path = write_hdf5(tmp_path / "a.h5")
    with pytest.raises(
        InputError, match=r'data.x: no dataset "X" in .*a.h5. It holds: x \(300, 4, 7\), y \(300,\)'
    ):
        open_data(path, x="X")
    with h5py.File(path, "a") as file:
        file["short"], file["text"] = Y[:5], [b"a"] * 300
        file.create_dataset("half", (300,), "f4", chunks=(10,))[:150] = 1
    for name, cause in {"short": "first axis", "text": "not numbers", "half": "never written"}.items():
        with pytest.raises(InputError, match=f"a.h5.*{cause}"):
            open_data(path, y=name)
    write_hdf5(tmp_path / "b.h5", X[:, :2])
    with pytest.raises(InputError, match=r"samples differ between files.*b.h5"):
        open_data(tmp_path)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"a.h5 cannot be read as HDF5.*truncated"):
        open_data(path)


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read from a file."""
    sizes, read, read_into = [], streams.read_at, streams.read_exactly_into
    monkeypatch.setattr(streams, "read_at", lambda *given: sizes.append(len(piece := read(*given))) or piece)
    monkeypatch.setattr(
        streams, "read_exactly_into", lambda *given: sizes.append(given[2].nbytes) or read_into(*given)
    )
    return sizes


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_is_read_about_once_on_four_ranks_as_reported_and_never_held_whole(tmp_path, bytes_read, save):
    x = np.random.default_rng(0).random((16_000, 250), np.float32)
    save(tmp_path / "a.npz", x=x, y=np.arange(len(x)))
    size = (tmp_path / "a.npz").stat().st_size
    open_data(tmp_path)
    assert sum(bytes_read) < (1.02 * size if save is np.savez_compressed else 3 << 20)

    bytes_read.clear()
    for rank in range(4):
        feed = feed_of(open_data(tmp_path), BatchShare(200, ranks=4, rank=rank))
        batches = feed.batches(0, 0)
        tracemalloc.start()
        for batch in (next(batches) for _ in range(feed.steps_per_epoch)):
            assert np.array_equal(batch["x"], x[batch["y"]])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 0.6 * x.nbytes
    factor = sum(bytes_read) / size
    assert 0.99 < factor < 1.25 and factor == pytest.approx(feed.read_factor, abs=0.1)


@pytest.mark.parametrize("kind", ["gzip", "concatenated", "stored blocks", "zlib"])
def test_a_compressed_stream_is_entered_at_any_bit(tmp_path, kind):
    content = np.random.default_rng(0).integers(0, 64, 900_000, np.uint8).tobytes()
    packed = {
        "gzip": lambda: gzip.compress(content, 1),
        "concatenated": lambda: gzip.compress(content[:444_444], 1) + gzip.compress(content[444_444:], 1),
        "stored blocks": lambda: gzip.compress(content, 0),
        "zlib": lambda: zlib.compress(content, 1),
    }[kind]()
    (path := tmp_path / "packed").write_bytes(packed)
    marks = range(20_000, len(content), 20_000)
    stream = streams.open_stream(str(path), streams.compression_of(packed), marks=marks)
    entries = stream.find_entry_points(tick=lambda: None)
    assert len({entry.bit % 8 for entry in entries}) >= (1 if kind == "stored blocks" else 7)
    stream.add_entry_points(entries)
    for mark in reversed(marks):
        assert stream.read_between(mark, min(mark + 50_000, len(content))) == content[mark : mark + 50_000]
    last = streams.open_stream(str(path), streams.compression_of(packed))
    last.add_entry_points(entries)
    assert b"".join(last.pieces(400_000)) == content[400_000:]


@pytest.mark.parametrize("samples", [100, 2000])
def test_a_flipped_byte_in_a_compressed_npz_is_refused(tmp_path, samples):
    x = np.random.default_rng(0).integers(0, 256, (samples, 500), np.uint8)
    np.savez_compressed(path := tmp_path / "a.npz", x=x, y=np.arange(samples))
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a.npz is damaged"):
        read_all(path)


def test_pickles_are_never_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]), y=Y[:2])
    with pytest.raises(InputError, match="holds object, not numbers"):
        open_data(tmp_path)


def test_npy_files_pair_up_by_name_or_folder_or_hold_records(tmp_path):
    for name, values in {
        "a/x/0.npy": X,
        "a/y/0.npy": Y,
        "b/X_train.npy": X,
        "b/y_train.npy": Y,
        "b/ids.npy": Y,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, values)
    records = np.zeros(300, [("x", "i8", (4, 7)), ("y", ">i8")])
    records["x"], records["y"] = X, Y
    np.save(tmp_path / "c.npy", records)
    np.testing.assert_array_equal(read_all(tmp_path)["x"], np.tile(X, (3, 1, 1)))
    np.save(tmp_path / "b/y_train.npy", Y[:-1])
    with pytest.raises(InputError, match=r"y_train.npy \(299\)"):
        open_data(tmp_path)
    (tmp_path / "b/y_train.npy").unlink()
    with pytest.raises(InputError, match=r'no "y" file to go with'):
        open_data(tmp_path)


def test_threads_may_read_chunks_while_others_read_through_the_library(tmp_path):
    x = np.random.default_rng(0).random((2000, 500))
    write_hdf5(tmp_path / "a.h5", x, chunks=(1, 500), compression="gzip")
    write_hdf5(tmp_path / "b.h5", x, chunks=(1, 500), compression="lzf")
    dataset = open_data(tmp_path)
    with ThreadPoolExecutor(8) as readers:
        for seed in range(3):
            samples = np.random.default_rng(seed).permutation(4000)[:2000]
            np.testing.assert_array_equal(dataset.gather(samples, readers)["x"], x[samples % 2000])


def test_idx_plain_and_gzipped(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(struct.pack(">4B3I", 0, 0, 11, 3, *X.shape) + X.astype(">i2").tobytes())
    )
    (tmp_path / "t-labels-idx1-ubyte").write_bytes(
        struct.pack(">4BI", 0, 0, 8, 1, 300) + Y.astype("u1").tobytes()
    )
    found = read_all(tmp_path)
    np.testing.assert_array_equal(found["x"], X)
    np.testing.assert_array_equal(found["y"], Y % 256)


def records(x, y):
    import tensorflow as tf

    examples = [tf.train.Example() for _ in x]
    for example, values, target in zip(examples, x, y, strict=True):
        example.features.feature["x"].bytes_list.value.append(values.astype("<i2").tobytes())
        example.features.feature["y"].float_list.value.extend([target, 0.5])
    return [example.SerializeToString() for example in examples]


RAW = {"features": {"x": {"dtype": "int16", "shape": [4, 7]}}}


@pytest.mark.usefixtures("tensorflow")
def test_tfrecord_compression_is_told_by_content(tmp_path):
    import tensorflow as tf

    x, y = np.tile(X, (10, 1, 1)), np.arange(3000)
    for kind in ("", "GZIP", "ZLIB"):
        with tf.io.TFRecordWriter(str(tmp_path / f"a{kind}.tfrecord"), kind) as writer:
            for record in records(x, y):
                writer.write(record)
    found = read_all(tmp_path, **RAW)
    np.testing.assert_array_equal(found["x"], np.tile(x, (3, 1, 1)))
    np.testing.assert_array_equal(found["y"][:, 0], np.tile(y, 3))
    with pytest.raises(InputError, match='"x" is 56 raw bytes'):
        open_data(tmp_path)


@pytest.mark.usefixtures("tensorflow")
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress])
def test_a_cut_tfrecord_names_file_and_record(tmp_path, pack):
    (tmp_path / "cut.tfrecord").write_bytes(pack(b"".join(map(frame, records(X, Y))))[:-40])
    with pytest.raises(InputError, match=r"cut.tfrecord: record 29\d"):
        open_data(tmp_path, **RAW)


@pytest.mark.usefixtures("tensorflow")
def test_gzipped_files_of_one_record_are_indexed_unread_and_checked_when_read(tmp_path):
    for number, record in enumerate([*records(X[:5], Y[:5]), *records(X[:1, :2], Y[:1])]):
        (tmp_path / f"{number}.tfrecord").write_bytes(gzip.compress(frame(record)))
    dataset = open_data(tmp_path, **RAW)
    np.testing.assert_array_equal(dataset.gather(np.arange(5))["x"], X[:5])
    with pytest.raises(InputError, match=r"5.tfrecord: record 0 .* other features or sizes"):
        dataset.gather(np.array([5]))


@pytest.mark.usefixtures("tensorflow")
def test_a_declared_dtype_never_changes_an_id_in_silence(tmp_path):
    import tensorflow as tf

    examples = [tf.train.Example() for _ in range(2)]
    for example, number in zip(examples, (3, 2**24 + 1), strict=True):
        example.features.feature["x"].float_list.value.append(0.5)
        example.features.feature["y"].int64_list.value.append(number)
    (tmp_path / "a.tfrecord").write_bytes(b"".join(frame(item.SerializeToString()) for item in examples))
    found = read_all(tmp_path, features={"x": {"dtype": "float16"}, "y": {"dtype": "int32"}})
    assert found["y"].tolist() == [3, 2**24 + 1] and found["x"].dtype == "float16"
    with pytest.raises(InputError, match=r'record 1 .* 16777217 in "y", which uint8 cannot hold'):
        read_all(tmp_path, features={"y": {"dtype": "uint8"}})
    with pytest.raises(InputError, match=r'record 0 .* 0.5 in "x"'):
        read_all(tmp_path, features={"x": {"dtype": "int32"}})
    with pytest.warns(UserWarning, match='float32 rounds some integers in "y"'):
        read_all(tmp_path, features={"y": {"dtype": "float32"}})


@pytest.mark.filterwarnings("ignore:.*alpha channel")
def test_images_by_class(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    for name in ("dog", "cat"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "Thumbs.db").write_bytes(b"\0\1")
    Image.fromarray(pixels).save(tmp_path / "cat/a.png")
    Image.fromarray(pixels).convert("RGBA").save(tmp_path / "dog/a.tiff")
    (turned := Image.Exif())[0x112] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "dog/b.png", exif=turned)
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "dog/c.tiff", exif=turned)
    found = read_all(tmp_path)
    np.testing.assert_array_equal(found["x"], [pixels] * 4)
    assert found["y"].tolist() == [0, 1, 1, 1]
    Image.fromarray(np.full((9, 9), 40_000, np.uint16)).save(tmp_path / "cat/deep.png")
    with pytest.raises(InputError, match=r"deep.png.*data.image"):
        open_data(tmp_path)
    resized = {"size": [4, 6], "mode": "rgb"}
    assert (read_all(tmp_path / "cat/deep.png", image=resized)["x"] == 40_000).all()
    assert (read_all(tmp_path, image=resized | {"bits": 8})["x"][1] == 40_000 >> 8).all()


def test_the_index_is_cached_until_a_file_changes_and_open_files_are_bounded(tmp_path, monkeypatch):
    folder, probed, probe = write_shards(tmp_path, [2] * 150), [], index.probe
    monkeypatch.setattr(
        index, "probe", lambda path, *rest, **more: probed.append(path) or probe(path, *rest, **more)
    )
    before = psutil.Process().num_fds()
    assert (
        len(read_all(folder)["x"]) == 300 and psutil.Process().num_fds() <= before + handles.MOST_OPEN_FILES
    )
    write_shards(folder, [3])
    assert len(open_data(folder)) == 301 and len(probed) == 151


def test_staged_and_cached_data_no_longer_needs_the_original(tmp_path):
    (tmp_path / "far").mkdir()
    write_hdf5(tmp_path / "far/a.h5", chunks=(16, 4, 7))
    dataset = open_data(tmp_path / "far", stage=str(tmp_path / "near"))
    dataset.cache = Cache(1 << 20)
    for gone in ("far", "near"):
        shutil.rmtree(tmp_path / gone)
        handles.forget_handles()
        for batch in one_epoch(dataset):
            np.testing.assert_array_equal(batch["x"], X[batch["y"]])


def test_a_cache_smaller_than_the_data_gives_the_same_values(tmp_path):
    x = np.tile(X, (10, 1, 1))
    dataset = open_data(write_hdf5(tmp_path / "a.h5", x))
    dataset.cache = Cache(200_000)
    for batch in (*one_epoch(dataset), *one_epoch(dataset, shuffle=False)):
        np.testing.assert_array_equal(batch["x"], x[batch["y"]])
    assert 0 <= dataset.cache.room < 70_000


def test_passing_read_errors_are_retried_and_lasting_ones_reported(tmp_path, monkeypatch):
    dataset, read, faults = open_data(write_hdf5(tmp_path / "a.h5")), handles.os.preadv, [2]

    def flaky(*arguments):
        faults[0] -= 1
        if faults[0] >= 0:
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(*arguments)

    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    monkeypatch.setattr(handles.os, "preadv", flaky)
    np.testing.assert_array_equal(dataset.gather(Y)["x"], X)
    faults[0] = 3
    with pytest.raises(RunError, match=r"samples 0 to 299 of .*a.h5 kept failing.*Stale"):
        dataset.gather(Y)
