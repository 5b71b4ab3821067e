"""Each guide, done to the letter on the file that it names, and what it promises."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import nbformat
import numpy as np
import pandas as pd
from astropy.table import Table
from nbclient import NotebookClient

import armillary as arm
from docs.pages import Reader, examples
from processes import ROOT, private_slurm, until


def test_finding_quasars(data, desk):
    shutil.copy(data / "survey/sdss_dr14_star_galaxy_qso.csv", "sdss.csv")
    pd.read_csv("sdss.csv")[["ra", "dec", *"ugriz"]].to_csv("photometry.csv", index=False)
    reader = Reader()
    reader.follow("docs/guides/quasars.md")

    found, sure = Table.read("quasars.fits"), pd.read_csv("sure.csv")
    purity = np.mean(found["class"] == "QSO")
    assert abs(len(found) - 850) < 25
    assert (sure["class"] == "QSO").mean() > purity > 0.9
    # The training rows were labelled out of fold, so only a new projection equals the candidates.
    again = arm.load("labelled.zarr").project("sdss.zarr").compute()
    is_quasar = (again.predicted == "QSO") & ~again.unlike_any
    assert list(Table.read("candidates.fits")["ra"]) == list(again.ra.values[is_quasar])
    printed = "".join(reader.printed)
    for share in re.search(r"(?s)\nQSO [^\n]* (0\.\d+)\n.*\npurity +\S+ +(\S+)", printed).groups():
        assert abs(float(share) - 0.92) < 0.015


def test_finding_lyman_break_galaxies(data, desk):
    shutil.copy(data / "survey/hdfn_fs99_eazy.cat", ".")
    Reader().follow("docs/guides/lyman-break.md")

    table = Table.read("hdfn_fs99_eazy.cat", format="ascii.commented_header").to_pandas()
    u, b, i = table[["f_f300w", "e_f300w"]].max(axis=1), table.f_f450w, table.f_f814w
    drops = (b > 10**0.52 * u) & (b * b > 10**0.48 * u * i) & (i < 10**0.6 * b)
    assert list(pd.read_csv("candidates.csv")["id"]) == list(table.id[drops])
    known = table.z_spec[drops & (table.z_spec > 0)]
    assert (drops.sum(), len(known), known.between(2, 3.4).all()) == (161, 18, True)
    assert table.z_spec[~drops].between(2, 3.5).sum() == 9
    more = pd.read_csv("more.csv")["z_spec"].dropna()
    assert (len(more), more.between(2.9, 4.1).sum()) == (9, 8)


class AtLoginNode(Reader):
    def armillary(self, words):
        cluster = Path("slurm.toml")
        if cluster.exists():  # this site's network is loopback
            cluster.write_text(
                cluster.read_text().replace('# interface = "ib0"', 'interface = "lo"')
            )
        super().armillary(words)

    def other(self, words):
        subprocess.run(words, check=True)
        until(lambda: not subprocess.check_output(["squeue", "--noheader"]), 600, pause=0.5)


def test_calibrating_redshifts_on_slurm(data, desk, require, tmp_path_factory, monkeypatch):
    require(shutil.which("slurmctld") and os.geteuid() == 0, "SLURM and root")
    shutil.copy(data / "formats/parquet/dc2_training_9816.pq", "dc2.parquet")
    Path("cluster-config").symlink_to(ROOT / "cluster-config")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with private_slurm(tmp_path_factory.mktemp("slurm")) as conf:
        monkeypatch.setenv("SLURM_CONF", str(conf))
        AtLoginNode().follow("docs/guides/redshifts.md")

    (log,) = Path().glob("armillary-*.log")
    assert re.search(r"(?s)Submitted 1 slurm job.*coverage", log.read_text())
    gold = pd.read_parquet("gold.parquet").merge(pd.read_parquet("dc2.parquet"), on="id")
    truth = gold.groupby("tomographic_bin")["redshift"].mean()
    assert len(gold) > 9000
    for number, nz in pd.read_csv("nz.csv").groupby("bin"):
        assert abs(np.average((nz.low + nz.high) / 2, weights=nz.density) - truth[number]) < 0.03


def test_abundances_by_condition(data, desk):
    page, reader = "docs/guides/cytometry.md", Reader()
    shutil.copytree(data / "cytometry/bodenmiller", "fcs")
    Path("samples.csv").write_text(examples(page)[0].text)
    reader.follow(page)

    shares = pd.read_csv("abundances.csv", index_col=["condition", "patient"])
    cells = reader.names["named"][["cluster_name", "file", "pS6", "condition"]].to_dataframe()
    first = cells["cluster_name"][cells["file"] == "PBMC_patient1_BCRXL.fcs"]
    assert shares.shape == (8, 6)
    assert np.isclose(shares["B cells"]["stimulated", 1], np.sum(first == "B cells") / 528)
    assert (shares["monocytes"]["stimulated"] < shares["monocytes"]["reference"]).all()
    signal = cells[cells["cluster_name"] == "B cells"].groupby("condition")["pS6"].median()
    assert signal["stimulated"] > 3 * signal["reference"]
    assert Path("markers.png").stat().st_size > 10_000


def test_portraits_and_modules(data, desk):
    shutil.copy(data / "formats/geo/GSE285754_series_matrix.txt.gz", ".")
    Reader().follow("docs/guides/portraits.md")

    table = pd.read_csv("GSE285754_series_matrix.txt.gz", sep="\t", comment="!", index_col=0)
    logs = np.log2(table)
    change = logs.iloc[:, :14].mean(axis=1) - logs.iloc[:, 14:].mean(axis=1)  # the last are healthy
    induced = pd.read_csv("induced.csv")["ID_REF"]
    assert 2 < 2 ** change[induced].mean() < 4
    assert set(change.nlargest(5).index) <= set(induced)
    assert Path("portraits.png").stat().st_size > 10_000


def test_naming_cell_types_in_a_notebook(data, desk):
    shutil.copy(data / "expression/pbmc3k_raw.h5ad", "pbmc3k.h5ad")
    notebook = nbformat.v4.new_notebook()
    for language, text in examples("docs/guides/expression.md"):
        if language == "python":
            notebook.cells.append(nbformat.v4.new_code_cell(text))
        else:
            Reader().shell(text)
    NotebookClient(notebook, timeout=600).execute()

    for cell in notebook.cells:
        if re.search(r"^(arm\.explore|views\.markers)", cell.source, re.MULTILINE):
            assert "application/vnd.holoviews_exec.v0+json" in cell.outputs[-1].data
    cells = anndata.read_h5ad("named.h5ad")
    published = pd.crosstab(cells.obs["map_cluster_name"], cells.obs["label"]).idxmax(axis=1)
    assert "CD4 T" in published["CD4 T"]
    assert dict(published.drop("CD4 T")) == {
        **{name: name for name in ("CD8 T", "NK", "B")},
        "CD14 monocyte": "CD14+ Mono",
        "FCGR3A monocyte": "FCGR3A+ Mono",
        "dendritic": "DC",
        "platelet": "Platelet",
    }
    assert cells.obs["map_cluster_name"].notna().mean() > 0.98
    assert cells.obsm["X_map"].shape == (2638, 2)
    assert Path("cell-types.png").stat().st_size > 10_000


def test_redshift_distributions(data, desk):
    shutil.copy(data / "formats/parquet/dc2_training_9816.pq", "dc2.parquet")
    reader = Reader()
    reader.follow("docs/guides/photo-z.md")

    found, survey = (arm.open(f"{name}.zarr").compute() for name in ("redshifts", "survey"))
    residuals = (found.predicted - found.redshift) / (1 + found.redshift)
    assert 1.4826 * np.median(abs(residuals)) < 0.018  # a default random forest has 0.023
    assert np.mean(abs(residuals) > 0.15) < 0.022  # and 2.5%
    for level in 68, 95:
        below, above = (found[f"{end}_{level}"] - found.redshift for end in ("lower", "upper"))
        assert abs(100 * np.mean(below * above < 0) - level) < 2
    is_sure = found.id.isin(reader.names["sure"].ancil["id"])
    assert abs(is_sure.mean() - 0.8) < 0.03
    assert np.mean(abs(residuals[is_sure]) > 0.15) < 0.005
    assert np.median(reader.names["densities"].sum(1) * 0.01).round(2) == 1
    assert (survey.upper_68 - survey.lower_68).mean() > (found.upper_68 - found.lower_68).mean()
    page = Path("redshifts.html").read_text()
    assert "Predicted against true" in page
    assert "Not drawn" not in page
