"""The one list of modules and names that have moved since a release. The old ones still import.

Runs keep their task's code and exports name a module, so those must keep working as written.
"""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# From a package to a package: modules, as `name` or `old=new`. A leading dot is relative.
MODULES = """
>settings resolve configs=files registry taskfile
>storage s3
>system processes=subprocess memory
cli>cli.commands asking=predict_input cluster deploy manage=runs new search tools=tasks train
cli>cli.commands use=model
cli>cli.display display=progress leaderboard output reference
cli>cli.remote remote=client parcel=request
data>storage fetch=download cache
engine>driver bandwidth
engine>engine accord=sync assessor=evaluator loop=trainer progress=state preparing=prepare
engine>engine norms=buffer_sync
engine>engine.checkpoint saver=checkpointer best=average initial=init
engine>engine.monitor meter=metrics stragglers failures reports
engine>engine.optim optimiser=optimizer schedule=scheduler
engine>inference saved=model inference=predict served=serving
engine>nn dropout largest=topk
launch>driver driver=plan resume scoring=evaluate doctor supervisor diagnosis=watchdog
launch>launch crew=base spinning=openmp
launch>launch.cluster jobs nodes preflight=capacity probe frames=log_stream staging
launch>launch.ray ray_host=host ray_worker=worker loopback=env fork_server fork_client
launch>tuning vetting=validate tuning=submit trial tune_host=tuner tune_actor=trainable
runs>storage folder=local bucket=s3_folder segments root=paths
search>search agenda=scheduler points=sampler population=pbt
search>search.report chronicle=reporter comparison=compare plots tables
tasks.federated>.data data=dataset encode newdata partition schema splitting words draws readers
tasks.federated.readers>tasks.federated.data.readers cifar folders glove idx leaf listing locate
tasks.federated.readers>tasks.federated.data.readers sentiment140 snli source table unlabelled
tasks.federated>.training algorithms dealing=assignment gradients round sampling server variates
tasks.recommendation>. account=report
tasks.recommendation>.data build catalogue examples=dataset filters histories interactions lists
tasks.recommendation>.data negatives newdata requests roles=schema sources splits values
tasks.recommendation>.evaluation evaluation=evaluate ranking
tasks.recommendation>.models.base recommender factors sequential dots
tasks.translation>. translate=predictor
tasks.translation>.data batches data=dataset encode holdout languages locate newdata requests text
tasks.translation>.data vocabulary formats
tasks.translation.formats>tasks.translation.data.formats aligned delimited part records tmx
tasks.translation>.models search=beam_search hub
tasks.vqa>.data columns data=dataset encode features frames heads locate media questions sampling
tasks.vqa>.data sources tokens usable vocabulary words
tasks.vqa>.models backbones encoders fetch fusion model=lrce pretrained swin
"""
# Of an old module: `old=new`, where `new` is a name in the module's new place, or `module:name`.
NAMES = """
engine.inference Trained=InferenceModel
engine.largest largest=topk
engine.loading ahead=prefetch
engine.plan Slice=MicroBatch
engine.saved Saved=SavedModel
"""


def _rows(table: str) -> Iterator[tuple[str, str, str]]:
    for first, *pairs in map(str.split, table.strip().splitlines()):
        for old, _, new in (pair.partition("=") for pair in pairs):
            yield first, old, new or old


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, ".".join(["raytrain", *parts]).split(".")))


PLACES: dict[str, str] = {}
RENAMED: dict[str, dict[str, str]] = {}
for _packages, _old, _new in _rows(MODULES):
    _source, _target = _packages.split(">")
    PLACES[_dotted(_source, _old)] = _dotted(_source * _target.startswith("."), _target, _new)
for _module, _old, _new in _rows(NAMES):
    _place = "raytrain." if ":" in _new else f"{PLACES.get(_dotted(_module), _dotted(_module))}:"
    RENAMED.setdefault(_dotted(_module), {})[_old] = _place + _new


def _old_name(module: str, name: str) -> Any:
    if name not in RENAMED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(RENAMED[module][name])


class _Loader(SourceFileLoader):
    """Gives a module its old names. Without a file, the module stands for the one that moved."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
            vars(module)["__getattr__"] = partial(_old_name, self.name)
            return
        moved = sys.modules[self.name] = import_module(PLACES[self.name])
        for name in RENAMED.get(self.name, ()):
            vars(moved).setdefault(name, _old_name(self.name, name))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in PLACES and not PLACES[name].startswith(f"{name}."):
            return ModuleSpec(name, _Loader(name, ""))
        if name in RENAMED and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, _Finder())
