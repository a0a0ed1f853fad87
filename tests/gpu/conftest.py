import pytest
import torch


@pytest.fixture(scope="session")
def device():
    if not torch.cuda.is_available():
        pytest.fail("the gpu suite needs an NVIDIA GPU", pytrace=False)
    return torch.device("cuda")
