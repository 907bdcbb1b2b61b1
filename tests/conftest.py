import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data() -> Path:
    if "SAM_PEFT_DATA" not in os.environ:
        pytest.skip("SAM_PEFT_DATA does not name a folder of real labelled images")
    return Path(os.environ["SAM_PEFT_DATA"]).resolve()
