from tests.slurm.conftest import cluster, site  # noqa: F401
