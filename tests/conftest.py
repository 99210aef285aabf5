import os

import pytest
from hypothesis import settings

# No test may reach a real cloud account or an instance's metadata service.
for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHMILL_"))]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest.register_assert_rewrite("testkit")
