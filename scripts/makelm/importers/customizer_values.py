"""The rules for NeMo Customizer's Helm values: those of its schema, and those across fields."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from makelm.config.document import Document
from makelm.config.settings import InvalidSetting
from makelm.config.validation import validate
from makelm.importers.values import switch

_PART = r"\w[\w.-]*"
_MODEL_URI = re.compile(
    rf"hf://{_PART}/{_PART}(@[\w./-]+)?|ngc://{_PART}(/{_PART}){{1,2}}(:[\w.-]+)?"
)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _yes_or_no(value: Any) -> Any:
    return switch(value) if isinstance(value, str) and value.isalpha() else value


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole)]
Exporter = Literal["otlp", "console", "none"]


class _Group(BaseModel):
    # As in the schema, further keys are allowed. The import lists them as not carried.
    model_config = ConfigDict(strict=True, protected_namespaces=())


class TrainingOption(_Group):
    training_type: Literal["sft"]
    finetuning_type: Literal["lora", "p_tuning", "all_weights"]
    num_gpus: Count
    num_nodes: Count = 1
    tensor_parallel_size: Count = 1

    @model_validator(mode="after")
    def _divides_its_gpus(self) -> Self:
        if (gpus := self.num_gpus * self.num_nodes) % self.tensor_parallel_size:
            message = f"num_gpus times num_nodes is {gpus}. Use a size that divides {gpus}"
            raise InvalidSetting("tensor_parallel_size", message)
        return self


class Packing(_Group):
    pack_size: Count = 1


class CatalogueModel(_Group):
    model_uri: str = ""
    model_path: str
    training_options: list[TrainingOption]
    micro_batch_size: Count = 1
    max_seq_length: Annotated[int, Field(ge=2048), BeforeValidator(_whole)]
    sequence_packing: Packing = Packing()

    @field_validator("model_uri")
    @classmethod
    def _names_a_model(cls, uri: str) -> str:
        if uri and not _MODEL_URI.fullmatch(uri):
            raise ValueError(
                "write hf://namespace/name[@version] or ngc://org/[team/]name[:version]"
            )
        return uri

    @model_validator(mode="after")
    def _can_be_trained(self) -> Self:
        if not self.training_options:
            raise InvalidSetting("training_options", "the list is empty. Add a way to train")
        if self.sequence_packing.pack_size > self.max_seq_length:
            message = f"the model takes {self.max_seq_length} tokens (max_seq_length). Lower it"
            raise InvalidSetting("sequence_packing.pack_size", message)
        return self


class Training(_Group):
    training_timeout: Count = 1


class Telemetry(_Group):
    enabled: Annotated[bool, BeforeValidator(_yes_or_no)] = True
    tracesExporter: Exporter = "none"
    metricsExporter: Exporter = "none"
    logsExporter: Exporter = "none"
    exporterOtlpEndpoint: str = ""


class Config(_Group):
    training: Training | None = None
    models: dict[str, CatalogueModel]
    openTelemetry: Telemetry | None = None

    @model_validator(mode="after")
    def _has_a_model(self) -> Self:
        if not self.models:
            raise InvalidSetting("models", "there is no model to tune. Add one")
        return self


class Values(_Group):
    customizerConfig: Config


def check_values(document: Document) -> None:
    # Checked apart, since other messages show the value.
    wandb = document.data.get("wandb")
    secret = wandb.get("secretValue") if isinstance(wandb, dict) else None
    if secret is not None and not (
        isinstance(secret, str) and re.fullmatch("|[a-zA-Z0-9]{32}", secret)
    ):
        raise document.error(("wandb", "secretValue"), "give 32 letters and digits, or none.")
    validate(Values, document.data, document, ())
