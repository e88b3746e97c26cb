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
data>data columns=legacy formats=structured lines=text numbers=values tables=loaded
data>storage fetch=download cache
engine>driver bandwidth
engine>engine accord=sync assessor=evaluator loop=trainer progress=state preparing=prepare
engine>engine norms=buffer_sync evaluate=evaluator session=trainer
engine>engine.checkpoint saver=checkpointer best=average initial=init
engine>engine.monitor meter=metrics stragglers failures reports=logger
engine>engine.optim optimiser=optimizer schedule=scheduler
engine>inference saved=model inference=predict served=serving
engine>nn dropout=fast_dropout largest=topk
launch>driver driver=plan resume scoring=evaluate doctor supervisor diagnosis=watchdog
launch>launch crew=base spinning=openmp
launch>launch.cluster jobs nodes preflight=capacity probe frames=log_stream staging
launch>launch.ray ray_host=host ray_worker=worker loopback=env fork_server fork_client
launch>tuning vetting=validate tuning=submit trial tune_host=tuner tune_actor=trainable
runs>storage folder=local bucket=s3_folder segments root=paths
search>search agenda=scheduler points=sampler population=pbt
search>search.report chronicle=reporter comparison=compare plots tables
tasks.federated>. newdata=prepare unused=prepare
tasks.federated>.data data=dataset encode partition draws=partition schema splitting=splits words
tasks.federated>.data readers readers.unlabelled=requests readers.listing=readers.source
tasks.federated.readers>tasks.federated.data.readers cifar folders glove idx leaf locate
tasks.federated.readers>tasks.federated.data.readers sentiment140 snli source table
tasks.federated>.models models.choice=factory
tasks.federated>.training algorithms dealing=assignment gradients round sampling server variates
tasks.recommendation>. newdata=prepare
tasks.recommendation>.data account=interactions build examples=dataset filters histories
tasks.recommendation>.data interactions negatives requests roles=schema sources splits values=legacy
tasks.recommendation>.evaluation evaluation=evaluate ranking
tasks.recommendation>.models.base catalogue lists=ragged recommender factors sequential dots
tasks.translation>. translate=predictor newdata=prepare
tasks.translation>.data batches=dataset data=dataset encode holdout=splits languages locate
tasks.translation>.data requests text vocabulary formats
tasks.translation.formats>tasks.translation.data.formats aligned part tmx
tasks.translation.formats>tasks.translation.data.formats delimited=legacy records=table
tasks.translation>.models search=beam_search hub=pretrained
tasks.translation.models>nn output=cross_entropy
tasks.vqa>.data columns data=dataset encode frames heads locate media questions
tasks.vqa>.data sampling=media sources tokens usable=filters vocabulary words=vocabulary
tasks.vqa>.models backbones encoders features fetch=pretrained fusion model=lrce pretrained swin
"""
# Of an old module: `old=new`, where `new` is a name in the module's new place, or `module:name`.
NAMES = """
cli.asking takes_text=inference.spelled:takes_text record_of=inference.spelled:record_of
cli.display Display
cli.parcel Parcel=RemoteRequest
cli.remote forward
cli.use ERRORS_SHOWN=driver.predict:ERRORS_SHOWN
data.columns BLANKS=data.values:BLANKS
data.columns plain_name=tasks.recommendation.data.schema:plain_name
data.fetch passing=run_file
data.formats UNCLOSED_QUOTE=data.delimited:UNCLOSED_QUOTE
data.numbers plain=plain_numbers mark_in=data.loaded:mark_in
data.tables SUFFIXES=data.folders:SUFFIXES is_table=data.folders:is_table
data.tables column_name=data.header:column_name names_in=data.header:names_in
data.tables as_text=data.values:as_text MISSING=data.values:MISSING
data.tables split_cells=data.legacy:split_cells SEPARATORS=data.legacy:TABLE_SEPARATORS
data.tables UNCLOSED=data.legacy:UNCLOSED
data.text decode=data.legacy:decode guess_encoding=data.legacy:guess_encoding
data.labelled Splits=data.legacy:Splits
data.typed find_tables=data.legacy:find_tables mark_of=data.legacy:mark_of
data.typed write_arrow=data.legacy:write_arrow
data.tables HEADER_WITHIN=data.delimited:HEADER_WITHIN MAX_BYTES=data.structured:MAX_OBJECT
engine.accord Message=SyncFlags Accord=StepSync
engine.assessor Assessor=Evaluator
engine.dropout Dropout=FastDropout
engine.evaluate Portion=inference.evaluate:SplitView predict_portion=inference.evaluate:predict_view
engine.inference Trained=InferenceModel
engine.largest largest=topk
engine.loading ahead=prefetch AHEAD=PREFETCH
engine.meter Meter=TrainMetrics
engine.norms RunningStatistics=BufferSync
engine.optimiser build_optimiser=build_optimizer
engine.plan Slice=MicroBatch
engine.progress Progress=TrainState
engine.saved Saved=SavedModel
engine.schedule rate_factor=lr_scale
engine.worker Seat=RankInfo work=run_worker
launch.crew Ending=LaunchResult Crew=Launcher
launch.diagnosis Verdict=RunResult judge=classify_exit
launch.driver Blueprint=RunPlan identify=new_metadata
launch.loopback SETTINGS=NODE_SETTINGS
launch.nodes Kept=NodeRecord kept=own_nodes
launch.resume check_same_data=driver.past:check_same_data
launch.ray_host OBJECT_STORE_BYTES=launch.ray.private:OBJECT_STORE_BYTES fit=launch.ray.trainer:fit
launch.ray_host ACTORS_IMPORT=launch.ray.fork_server:ACTORS_IMPORT
launch.supervisor View=Reporter Terms=TrialOptions
launch.torchrun Torchrun=TorchrunLauncher
launch.vetting vet=validate_search
processes Helper=ManagedProcess
runs.attempt State=AttemptStatus Pulse=Heartbeat birth_of=start_time_of
runs.bucket Bucket=S3Folder
runs.checkpoints first_whole=first_intact
runs.clean whole_run=entire_run
runs.folder SCRAP=TEMPORARY
runs.run Identity=RunMetadata Standing=RunProgress Run=RunDir
search.agenda Order=TrialJob Agenda=TrialScheduler
search.chronicle Chronicle=SearchReporter
search.points dice=rng_for
search.ranking standing_for=best_run_of
search.removal whole=of_run
tracking.board Board=TensorBoardWriter
tracking.mirror BATCH_BYTES=tracking.curves:BATCH_BYTES
tasks.federated.data MARGIN UNSEEN Batch flip_and_crop pad_texts has_training Examples
tasks.federated.dealing Turn=ClientChunk Dealer=Assigner
tasks.federated.metrics spread=client_statistics
tasks.federated.models.dense Standardise=Normalize
tasks.federated.models.images Thinned=ZeroPadShortcut Block=BasicBlock MeanOfPixels=GlobalAvgPool
tasks.federated.models.text Recurrent=RnnClassifier
tasks.federated.partition Mix=LabelShares settle=resolve divide=assign
tasks.federated.predictor Classifier=FederatedPredictor
tasks.federated.readers.sentiment140 is_ours=matches
tasks.federated.readers.table gist=label_key
tasks.federated.readers.table LABELS=tasks.federated.data.readers.columns:LABELS
tasks.federated.readers.table USERS=tasks.federated.data.readers.columns:USERS
tasks.federated.readers.table TEXTS=tasks.federated.data.readers.columns:TEXTS
tasks.federated.readers.table ROW_NAMES=tasks.federated.data.readers.columns:ROW_NAMES
tasks.federated.readers.table SURVEYED=tasks.federated.data.readers.columns:SURVEYED
tasks.federated.readers.table FEW_CLASSES=tasks.federated.data.readers.columns:FEW_CLASSES
tasks.federated.readers.folders SUFFIXES=tasks.federated.data.readers.images:SUFFIXES
tasks.federated.readers.folders FORMATS=tasks.federated.data.readers.images:FORMATS
tasks.federated.readers.folders USUAL_SIDE=tasks.federated.data.readers.images:USUAL_SIDE
tasks.federated.readers.folders SURVEYED=tasks.federated.data.readers.images:SURVEYED
tasks.federated.readers.folders decode=tasks.federated.data.readers.images:decode
tasks.federated.readers.folders to_grey=tasks.federated.data.readers.images:to_grey
tasks.federated.splitting split=complete
tasks.recommendation.account Account=DataSummary
tasks.recommendation.config Width=tasks.recommendation.models.base.config:Width
tasks.recommendation.evaluation predict baseline score
tasks.recommendation.negatives Negatives=NegativeSampler
tasks.recommendation.predictor Recommendations=RecommendationPredictor
tasks.recommendation.ranking pieces=chunks
tasks.recommendation.splits openings=first_rows
tasks.recommendation.values in_days=tasks.recommendation.data.splits:in_days
tasks.recommendation.values fault=tasks.recommendation.data.interactions:fault
tasks.recommendation.values mostly_dates=tasks.recommendation.data.schema:mostly_dates
tasks.recommendation.values Floats=data.values:Floats ABSENT=data.values:ABSENT
tasks.recommendation.values looks_like_dates=data.values:looks_like_dates
tasks.recommendation.values unreadable=data.values:unreadable
tasks.translation.data FACTS facts_in Pairs
tasks.translation.formats.records parquet=table json_records=table
tasks.translation.formats.records Records=tasks.translation.data.formats.legacy:Records
tasks.translation.holdout Division=Splits divide=assign_splits
tasks.translation.hub Tokens=HubVocabulary
tasks.translation.models.hybrid Reader=BiLstm
tasks.translation.models.layers Cache=KVCache
tasks.translation.search search=beam_search
tasks.translation.text Tally=ProblemCounts
tasks.translation.translate Lines=TranslationPredictor
tasks.translation.vocabulary Marks=SpecialTokens Pieces=SentencePiece
tasks.vqa.backbones Standardiser=Standardizer
tasks.vqa.data LINKS Batch links_of seen_rows=input_rows Questions
tasks.vqa.features Frozen=FrozenEncoder
tasks.vqa.metrics whole_counts=rounded_counts
tasks.vqa.predictor Asked=Request Answerer=VqaPredictor
tasks.vqa.pretrained gather=prepare_encoders
tasks.vqa.tokens Reader=QuestionTokenizer
tasks.vqa.usable sift=filter_questions
tasks.vqa.words Tokeniser=WordTokenizer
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
