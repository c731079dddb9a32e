"""Prints a b^T as mmasim's bit-accurate model of CDNA3 computes it, for the 16-row matrices that standard input has."""

import json
import sys

import torch
from mmasim.amd.sim import MFMA

job = json.load(sys.stdin)
instruction = MFMA("CDNA3", job["instruction"])
a, b = (torch.tensor(job[name]).view(16, -1) for name in "ab")
sums = torch.zeros(16, 16)
for a_part, b_part in zip(a.split(instruction.k, 1), b.split(instruction.k, 1)):
    sums = instruction(a_part.to(instruction.a_type), b_part.T.to(instruction.b_type), sums)
json.dump(sums.flatten().tolist(), sys.stdout)
