"""Data and scoring for the SMILES example. Needs `pip install rdkit`.

prepare: write the 10,000 WEHI screening compounds that RDKit ships, and the sulfonamides among them.
judge:   score the SMILES on standard input.
"""

import csv
import sys
from pathlib import Path

import rdkit
from rdkit import Chem, RDLogger

FOLDER = Path(__file__).resolve().parents[2] / "runs/smiles-data"
SULFONAMIDE = Chem.MolFromSmarts("S(=O)(=O)N")


def prepare() -> None:
    with (Path(rdkit.__file__).parent / "Data/Pains/test_data/wehi_mols.csv").open() as file:
        molecules = [found for row in csv.reader(file) if (found := Chem.MolFromSmiles(row[0]))]
    FOLDER.mkdir(parents=True, exist_ok=True)
    subset = [molecule for molecule in molecules if molecule.HasSubstructMatch(SULFONAMIDE)]
    for name, chosen in (("all.smi", molecules), ("sulfonamides.smi", subset)):
        (FOLDER / name).write_text("".join(Chem.MolToSmiles(molecule) + "\n" for molecule in chosen))
        print(f"Wrote {len(chosen):,} molecules to {FOLDER / name}")


def judge() -> None:
    lines = sys.stdin.read().splitlines()
    valid = [found for line in lines if line and (found := Chem.MolFromSmiles(line))]
    new = {Chem.MolToSmiles(molecule) for molecule in valid} - set((FOLDER / "all.smi").read_text().split())
    sulfonamides = sum(molecule.HasSubstructMatch(SULFONAMIDE) for molecule in valid)
    print(
        f"{len(valid)} of {len(lines)} are valid; of those, {len(new)} are new, {sulfonamides} sulfonamides"
    )


if __name__ == "__main__":
    RDLogger.DisableLog("rdApp.*")
    if sys.argv[1:] not in (["prepare"], ["judge"]):
        sys.exit(__doc__)
    prepare() if sys.argv[1] == "prepare" else judge()
