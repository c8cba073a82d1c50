from pathlib import Path

from setuptools import find_packages, setup

FORMAT_EXTRAS = {
    "netcdf": ["cftime>=1.6,<2", "netCDF4>=1.7,<2"],
    "nifti": ["nibabel>=5.3,<6"],
    "s3": ["s3fs>=2025.1"],
    "zarr": ["cftime>=1.6,<2", "zarr>=3.1,<4"],
}

setup(
    name="hvdtrain",
    version="0.1.0",
    description="Data-parallel Keras training on Horovod and MPI: the same run on any number of ranks",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",
    packages=find_packages(include=["hvdtrain", "hvdtrain.*"]),
    package_data={"hvdtrain": ["py.typed", "*/*.j2", "kernels/source/*"]},
    entry_points={"console_scripts": ["hvdtrain = hvdtrain.cli.main:main"]},
    # Horovod is absent on purpose: pip cannot build it. `hvdtrain install-horovod` does.
    install_requires=[
        "tensorflow>=2.21,<2.22",
        "keras>=3.16,<3.17",
        "mpi4py>=4.1,<5",
        "numpy>=2.4,<3",
        "tqdm>=4.66,<5",
        "pydantic>=2.12,<3",
        "charset-normalizer>=3.4,<4",
        "tifffile>=2025.1",
        "ruamel.yaml>=0.19,<0.20",
        "psutil>=7,<8",
        "h5py>=3.14,<3.15",
        "hdf5plugin>=7,<8",
        "pyarrow>=27,<28",
        "pillow>=13,<14",
        "google-crc32c>=1.7,<2",
        "ml_dtypes>=0.5,<1",
        "tensorboard>=2.21,<3",
        "matplotlib>=3.10,<4",
        "jinja2>=3.1,<4",
        "cloudpickle>=3,<4",
        "isal>=1.7,<2",
        "loky>=3.5,<4",
        "wheel>=0.45,<1",
        "pyyaml>=6,<7",  # Horovod's, so that it can be built without a network.
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]>=2.21,<2.22"],
        "keras2": ["tf_keras>=2.21,<2.22"],
        "notify": ["apprise>=2,<3"],
        **FORMAT_EXTRAS,
        "test": [
            *(package for packages in FORMAT_EXTRAS.values() for package in packages),
            "aiosmtpd>=1.4,<2",
            "apprise>=2,<3",
            "hypothesis>=6.100,<7",
            "import-linter>=2.18,<3",
            "mypy>=2.5,<2.6",
            "pandas>=2.2,<4",
            "pytest>=9,<10",
            "pytest-timeout>=2.4,<3",
            "ruff>=0.17,<0.18",
            "tf_keras>=2.21,<2.22",
            "trustme>=1.2,<2",
            "types-psutil",
            "types-PyYAML",
            "types-tqdm",
            "webdataset>=1,<2",
            "xarray>=2025.1",
        ],
    },
)
