# For Linux and macOS. On Windows use WSL: conda-forge has no such build of torch there.
name: planewise
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - quarto=1.9
  # OpenBLAS by measurement (docs/performance.md); its OpenMP build shares one thread pool with torch.
  - libblas=*=*openblas
  - libopenblas=0.3
  - pytorch=2.13.*=cpu_generic*
  - numpy=2.5
  - scipy=1.18
  - pandas=3.0
  - scikit-learn=1.9
  - scikit-image=0.26
  - umap-learn=0.5
  - numba=0.68
  - matplotlib-base=3.11
  - seaborn-base=0.13
  - plotly=7.1
  # The parts of Jupyter that Quarto and papermill run on
  - jupyter_core=5.9
  - ipykernel=7.4
  - nbclient=0.11
  - nbformat=5.11
  - papermill=2.7
  - anndata=0.13
  - charset-normalizer=3.5
  - cloudpickle=3.1
  - distributed=2026.8
  - filelock=4.2
  - joblib=1.6
  - narwhals=2.27
  - openpyxl=3.1
  - platformdirs=4.13
  - pyarrow=25.0
  - pydantic=2.14
  - pyyaml=6.0
  - skops=0.13
  - threadpoolctl=3.7
  - tqdm=4.70
  # Development
  - hatchling=1.32
  - hypothesis=6.170
  - lightgbm=4.7.*=cpu*
  - mypy=1.20
  - polars=1.44
  - pytest=9.1
  - pytest-xdist=3.8
  - python-build=1.6
  - ruff=0.16
  - selenium=4.51
  - skorch=1.3
  - timm=1.0
  - transformers=5.17
  - uv=0.12
  - xgboost=3.4.*=cpu*
  - pip=26.2
  - pip:  # not on conda-forge
      - griffe2md==1.5.*
      - import-linter==2.18.*
      - inverse-projections==0.1.*
      - scikit-dimension==0.5.*
      - ziamath==0.13.*
      - --editable .
