"""The settings of federated classification."""

from typing import Annotated, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raytrain.config import (
    Beta,
    Config,
    Count,
    Encoding,
    FileData,
    Int,
    Listed,
    Location,
    MicroBatches,
    ModelConfig,
    Names,
    OptimConfig,
    Section,
    TrainConfig,
    Unset,
    setting,
)

MAX_CLIENTS = 1_000_000


def _canonical(name: object) -> object:
    if not isinstance(name, str):
        return name
    spellings = {"episode++": "episode_mem", "centralized": "centralised"}
    return spellings.get(name.lower(), name.lower())


AlgorithmName: TypeAlias = Literal[
    "fedavg",
    "local_clip",
    "fedprox",
    "scaffold",
    "scaffold_clip",
    "episode",
    "episode_mem",
    "minibatch_clip",
    "naive_parallel_clip",
    "minibatch_sgd",
    "fedadam",
    "fedyogi",
    "local_only",
    "centralised",
]
ModelName: TypeAlias = Literal[
    "auto", "logreg", "mlp", "cnn", "resnet18", "resnet32", "resnet56", "rnn"
]
ClientCount: TypeAlias = Annotated[Annotated[Count, Field(le=MAX_CLIENTS)] | None, Unset]
Positive: TypeAlias = Annotated[Annotated[float, Field(gt=0)] | None, Unset]
Concentration: TypeAlias = Annotated[float, Field(ge=1e-6, le=1e6)]


class Federation(Section):
    algorithm: Annotated[AlgorithmName, BeforeValidator(_canonical)] = setting(
        "episode_mem",
        "The algorithm. episode_mem is EPISODE++, and goes by that name too. local_only and "
        "centralised are baselines. A private run defaults to fedavg.",
    )
    clients: ClientCount = setting(None, "Simulated clients. Absent: 8, or one for each user.")
    sampled: ClientCount = setting(None, "Clients in a round. Absent: all, up to 20.")
    local_steps: Int = setting(4, "Batches that a client takes in a round.", ge=1, le=100_000)
    loss: Literal["hinge", "cross_entropy"] = setting("hinge", "hinge is Crammer and Singer's.")
    clip: Positive = setting(
        None, "Length of a clipped step; norms over clip / optim.lr are clipped. Absent: optim.lr."
    )
    weighting: Literal["auto", "equal", "examples"] = setting(
        "auto", "A client's weight in averages. auto: equal, but examples for fedadam and fedyogi."
    )
    partition: Literal["auto", "heterogeneity", "dirichlet", "user"] = setting(
        "auto", "How examples are divided among clients. auto follows the data and the settings."
    )
    heterogeneity: Annotated[Annotated[float, Field(ge=0, le=1)] | None, Unset] = setting(
        None, "heterogeneity: share of the examples that is assigned in label order. Absent: 0.7."
    )
    alpha: Annotated[Concentration | None, Unset] = setting(
        None, "dirichlet partition: concentration; lower is more skewed. Absent: 0.5."
    )
    on_empty: Literal["error", "skip"] = setting("error", "What to do with an empty client.")
    sampling: Literal["uniform", "dirichlet", "target", "periodic", "poisson"] = setting(
        "uniform", "How a round's clients are drawn. A private run defaults to poisson."
    )
    sampling_alpha: Concentration = setting(1.0, "dirichlet and target sampling: concentration.")
    block: ClientCount = setting(
        None, "periodic sampling: consecutive clients that take part together. Absent: sampled."
    )
    period: Count = setting(1, "periodic sampling: rounds before the next block takes over.")
    mu: float = setting(0.01, "fedprox: weight of the proximal term.", ge=0)
    server_lr: Positive = setting(None, "Server's rate. Absent: 0.1 for fedadam, 0.01 for fedyogi.")
    server_eps: float = setting(1e-3, "fedadam, fedyogi: added to the denominator.", gt=0)
    init_variates: bool = setting(
        True, "Start control variates as gradients of all clients. false: as zeros."
    )
    dp_epsilon: Positive = setting(
        None, "Budget of client-level differential privacy. Absent: the run is not private."
    )
    dp_delta: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, Unset] = setting(
        None, "Private runs: δ. Absent: 1e-5, or less among over 10,000 clients."
    )
    dp_clip: float = setting(1.0, "Private runs: largest norm of a client's change.", gt=0)
    dp_rounds: Annotated[Count | None, Unset] = setting(
        None, "Private runs: rounds that the budget is spread over. Absent: the run's first length."
    )
    memory_mb: Int = setting(
        2048,
        "Control variates larger than this are kept on disk, and not on the device.",
        ge=0,
        resumable=True,
    )
    spill_to: Location | None = setting(
        None, "Folder for control variates on disk. Absent: raytrain's cache.", resumable=True
    )


def _rising(levels: tuple[int, int] | None) -> tuple[int, int] | None:
    if levels and levels[0] >= levels[1]:
        raise ValueError("expected the lowest level and then a higher one, like 0,4095")
    return levels


class LabelledData(FileData):
    label: str | None = setting(None, "A table's label column. Absent: found by its name.")
    inputs: Annotated[tuple[str, ...], Listed] = setting(
        (),
        "A table's input columns: one of images, one or two of text, or any of numbers, "
        "categories and vectors. Absent: as found.",
    )
    ignore: Names = setting((), "Columns of a table that are no inputs.")
    categories: Names = setting((), "Columns that hold categories, beside those that are found.")
    missing: Literal["fill", "bad"] = setting(
        "fill", "A table's missing inputs. fill: numbers get their mean. bad: see data.on_bad."
    )
    header: Annotated[bool | None, Unset] = setting(
        None, "Whether a table's first row names its columns. Absent: it must look so."
    )
    per_client: Annotated[bool | None, Unset] = setting(
        None, "Whether each file or folder of the data is one client's. Absent: as found."
    )
    images: Location | None = setting(
        None, "Folder of the images that a table or LEAF names. Absent: beside it.", resumable=True
    )
    user: str | None = setting(
        None, "A table's column of users. Absent: user or client, if it is there. none: no column."
    )
    decimal: Literal["auto", "point", "comma"] = setting("auto", "A table's decimal mark.")
    encoding: Encoding = setting(
        None, "Encoding of text files. Absent: UTF-8, UTF-16, UTF-32 or Windows-1252, as found."
    )
    on_bad: Literal["error", "skip"] = setting(
        "error", "What to do with corrupt images and incomplete rows."
    )
    hold_out: Literal["auto", "user", "example"] = setting(
        "auto", "What a missing split is held out by. auto: user, if there are 50 or more."
    )
    image_size: Annotated[Annotated[Int, Field(ge=4, le=1024)] | None, Unset] = setting(
        None, "Side of the square that image files are stretched to. Absent: as is, up to 64."
    )
    grey_range: Annotated[tuple[Int, Int] | None, Listed, Unset, AfterValidator(_rising)] = setting(
        None,
        "Levels of 16-bit images that become black and white. Absent: the training images' own.",
        resumable=True,
    )
    image_bits: Int = setting(
        16,
        "16: grey images of more than 8 bits keep them all. 8: they are cut to 256 levels.",
        ge=8,
        le=16,
        multiple_of=8,
    )
    augment: Annotated[bool | None, Unset] = setting(
        None, "Flip and crop training images. Absent: if they have colour."
    )
    vectors: Location | None = setting(
        None, "A GloVe text file, whose vectors stay frozen. Absent: learn them.", resumable=True
    )
    tokens: Literal["auto", "words", "whitespace", "characters"] = setting(
        "auto",
        "words also splits off punctuation and endings such as n't. auto: words, but characters "
        "if the next one is the label.",
    )
    lowercase: Annotated[bool | None, Unset] = setting(
        None, "Lower the case of text. Absent: for words, without data.vectors."
    )
    vocabulary: Count = setting(20_000, "Commonest training words that get a learned vector.")
    max_words: Int = setting(200, "Words kept of a text.", ge=1, le=100_000)
    sample_examples: Int = setting(5000, "Images in the built-in sample.", ge=20, le=1_000_000)


class ClassifierModel(ModelConfig):
    name: ModelName = setting("auto", "The model. auto follows the data.")
    width: Int = setting(
        128, "Hidden units of mlp and cnn, and of each direction of rnn.", ge=1, le=16384
    )
    norm: Literal["batch", "group"] = setting(
        "batch", "ResNets: BatchNorm, or GroupNorm with two groups, as a private run defaults to."
    )
    layers: Int = setting(1, "mlp: hidden layers.", ge=1, le=64)
    dropout: float = setting(0.0, "Dropout before each linear layer.", ge=0, lt=1)
    cell: Literal["lstm", "gru", "tanh"] = setting("lstm", "rnn: the recurrent cell.")
    pooling: Literal["max", "mean"] = setting("max", "rnn: how a sentence's states are pooled.")
    embedding: Int = setting(64, "rnn: width of learned word vectors.", ge=1, le=4096)
    head_width: Int = setting(128, "rnn: width of the two layers after pooling.", ge=1, le=16384)
    linear_head: bool = setting(False, "rnn: leave tanh and dropout out of those layers.")


class Rounds(TrainConfig):
    batch_size: Count = setting(32, "Examples in one local step of one client.")
    micro_batches: MicroBatches = setting(
        None,
        "Parts that a round's clients are cut into. More use less memory. Absent: one per worker. "
        "auto starts there, or auto:N at N, and doubles them when memory runs out.",
        resumable=True,
    )


class LocalOptim(OptimConfig):
    name: Literal["adamw", "adam", "sgd"] = setting("sgd", "Clients always use plain SGD.")
    lr: float = setting(0.1, "A client's peak learning rate.", gt=0)
    weight_decay: float = setting(5e-4, "Weight decay, of all parameters.", ge=0)
    betas: Annotated[tuple[Beta, Beta], Listed] = setting(
        (0.9, 0.99), "fedadam, fedyogi: the server's two decay rates."
    )
    momentum: Beta = setting(0.0, "Clients have no momentum.")


class FederatedConfig(Config):
    data: LabelledData = LabelledData()
    model: ClassifierModel = ClassifierModel()
    train: Rounds = Rounds()
    optim: LocalOptim = LocalOptim()
    federated: Federation = Federation()

    @model_validator(mode="after")
    def _settings_apply_to_a_round(self) -> Self:
        train, optim = self.train, self.optim
        plain = (
            "clients take plain SGD steps. For an adaptive server, use federated.algorithm=fedadam"
        )
        refusals = {
            f"optim.name={optim.name}": (optim.name != "sgd", plain),
            "optim.momentum": (optim.momentum, plain),
            "optim.eps": (optim.eps, "use federated.server_eps"),
            "optim.group_lr": (optim.group_lr, "a step has one rate, optim.lr"),
            "train.clip_norm": (
                train.clip_norm,
                "use federated.clip with an algorithm that clips, like local_clip or episode_mem",
            ),
            "train.batch_tokens": (train.batch_tokens, "use train.batch_size"),
            "train.precision=fp16": (train.precision == "fp16", "no loss is scaled, so use bf16"),
        }
        for key, (given, remedy) in refusals.items():
            if given:
                raise ValueError(f"{key} does not apply to a federated round: {remedy}")
        return self
