import pytest
import torch


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    """Tensors are made on each device that there is, from a fixed seed."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param
