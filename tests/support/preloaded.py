"""All that the fork server does once, so that no forked command has to. Only it imports this."""

import gc
import os
import subprocess
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

import forked
import real_waits

MODULES = [
    *("pytest", "pandas", "pyarrow.pandas_compat", "torch._dynamo"),
    *("mlflow.store.tracking.sqlalchemy_store", "alembic.command", "sqlalchemy.dialects.sqlite"),
    *(
        "raytrain.cli.main",
        "raytrain.cli.display.progress",
        "raytrain.inference.predict",
        "raytrain.simple",
    ),
    *("raytrain.driver.resume", "raytrain.driver.evaluate"),
    *["raytrain.tuning.submit"] * bool(find_spec("ray")),
    *("raytrain.testing.commands", "raytrain.engine.strategy.fsdp"),
    *(point.module for point in entry_points(group="raytrain.tasks")),
]

gc.disable()
for module in MODULES:
    if find_spec(module.partition(".")[0]):  # the tests for a real GPU need no MLflow
        import_module(module)
if "REAL_GPUS" in os.environ:
    real_waits.install()
# A collection in a fork would copy every page that it looks at. So what is here now stays frozen,
# and all that a command makes stays collectable.
gc.freeze()
gc.freeze = gc.unfreeze = lambda: None
gc.enable()
subprocess.Popen = forked.Popen
