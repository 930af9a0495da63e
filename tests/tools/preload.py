"""What the server of tests/warm.py imports once for all of its forks."""

import timm  # noqa: F401
import torch

import conceptry.api
import conceptry.trainer.cli.main
import conceptry.trainer.report.page
import conceptry.trainer.training.zero  # noqa: F401
import tests.warm  # noqa: F401
from conceptry.trainer.internals.deepspeed import import_deepspeed
from tests.tools.thrift import share_work_between_runs

import_deepspeed(torch.device("cpu"))
share_work_between_runs()
