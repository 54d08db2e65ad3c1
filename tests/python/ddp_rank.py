"""One training step of a split model under DistributedDataParallel, for test_split.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
model = torch.export.load(folder / "split.pt2").module()
batch = torch.load(folder / "batches.pt")[dist.get_rank()]
wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.05)
wrapped(batch).square().mean().backward()
if dist.get_rank() == 0:
    torch.save({name: own.grad for name, own in model.named_parameters()}, folder / "gradients.pt")
dist.destroy_process_group()
