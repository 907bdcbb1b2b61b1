"""Joining the processes of a launcher on processors, where MMEngine expects GPUs."""

import atexit
import os
import subprocess

import torch.distributed as distributed

from sam_peft.errors import UserError
from sam_peft.inference.ranks import PATIENCE

# Each launcher's variables for the rank, the number of ranks and the rank on this machine.
_VARIABLES = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}
_STARTERS = {"pytorch": "torchrun", "slurm": "srun", "mpi": "mpirun"}


def check_launched(launcher: str) -> None:
    if missing := [name for name in _VARIABLES[launcher] if name not in os.environ]:
        raise UserError(
            f"--launcher {launcher} needs to be started by {_STARTERS[launcher]}: "
            f"{missing[0]} is not set."
        )


def join_on_cpu(launcher: str) -> None:
    for name, source in zip(_VARIABLES["pytorch"], _VARIABLES[launcher], strict=True):
        os.environ[name] = os.environ[source]
    os.environ.setdefault("MASTER_PORT", "29500")
    if "MASTER_ADDR" not in os.environ:
        if launcher != "slurm":
            raise UserError(f"--launcher {launcher}: set MASTER_ADDR to the first machine's name.")
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    distributed.init_process_group("gloo", timeout=PATIENCE)
    atexit.register(distributed.destroy_process_group)
