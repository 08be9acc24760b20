"""The test cluster does what tests of whole studies rely on."""

from makelm.launch.container import PYTHON, Container, wrap
from makelm.launch.image_store import prepare

ALL_REDUCE = """
import os, torch, torch.distributed as dist
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
total = torch.tensor(rank + 1)
dist.all_reduce(total)
print(rank, os.environ["SLURM_NODEID"], os.environ["CUDA_VISIBLE_DEVICES"], int(total))
dist.destroy_process_group()
"""


def test_two_nodes_all_reduce_inside_apptainer(slurm, sif, tmp_path):
    container = Container(runtime="apptainer", image=str(sif))
    image = prepare(container, tmp_path)
    command = wrap(container, image, [PYTHON, "-c", ALL_REDUCE], folder=tmp_path, home=tmp_path)
    result = slurm.run(["srun", "--nodes=2", "--gres=gpu:2", *command], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["0 0 0,1 3", "1 1 0,1 3"]


def test_srun_works_in_a_job_that_has_lost_slurm_conf(slurm, tmp_path):
    shell = "env -u SLURM_CONF srun printenv SLURMD_NODENAME > nodes"
    slurm.run(["sbatch", "--wait", "--nodes=2", "--wrap", shell], cwd=tmp_path, check=True)
    assert sorted((tmp_path / "nodes").read_text().split()) == ["n1", "n2"]
