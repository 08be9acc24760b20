"""A model's own code, in the form that transformers loads with `trust_remote_code=True`.

makelm saves this file with such a model, and adds a call of `export` that holds the model's source
files unchanged. They lie in one file because transformers follows no absolute import or package.
"""

import builtins
import hashlib
import importlib.abc
import importlib.util
import inspect
import sys
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import QuestionAnsweringModelOutput, SequenceClassifierOutput

HEADS = {
    "ForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "ForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "ForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
"""The endings of the classes with a head for fine-tuning, and where transformers lists its own."""


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the sources as a package, in which they also find each other by absolute imports."""

    def __init__(self, sources: dict[str, list[str]]) -> None:
        self.package = f"plugin_{hashlib.sha256(repr((__file__, sources)).encode()).hexdigest()}"
        self._sources = {f"{__file__}/{file}": "".join(lines) for file, lines in sources.items()}
        self._files = {self.package: ""}
        for file in sources:
            parts = [self.package, *file.removesuffix(".py").removesuffix("/__init__").split("/")]
            for end in range(2, len(parts)):
                self._files.setdefault(".".join(parts[:end]), "")
            self._files[".".join(parts)] = f"{__file__}/{file}"

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if (file := self._files.get(name)) is None:
            return None
        is_package = not file or file.endswith("/__init__.py")
        return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def get_source(self, name: str) -> str:
        return self._sources.get(self._files[name], "")

    def exec_module(self, module: Any) -> None:
        module.__file__ = self._files[module.__name__] or __file__
        module.__builtins__ = vars(builtins) | {"__import__": self._import}
        exec(compile(self.get_source(module.__name__), module.__file__, "exec"), vars(module))

    def _import(
        self, name: str, scope: Any = None, _: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top = f"{self.package}.{name.partition('.')[0]}"
        if level or top not in self._files:
            return __import__(name, scope, None, fromlist, level)
        module = __import__(f"{self.package}.{name}", scope, None, fromlist)
        return module if fromlist else sys.modules[top]


def stock_ancestor(model_class: type) -> Any:
    """The class of transformers' own from which it is derived, if any."""
    stock = (
        one for one in model_class.__mro__ if one.__module__.startswith("transformers.models.")
    )
    return next(stock, None)


def _with_stock_head(own: Any, stock_classifier: Any) -> type:
    """The stock classifier on the model's own body, so that the two compare fairly."""

    class Classifier(stock_classifier):  # type: ignore[misc]
        def __init__(self, config: Any) -> None:
            super().__init__(stock_classifier.config_class.from_dict(config.to_dict()))
            body, self.config = own(config).base_model, config
            if getattr(body, "pooler", False) is None:  # A masked LM has none.
                body.pooler = self.base_model.pooler
            setattr(self, self.base_model_prefix, body)
            self.post_init()

    return Classifier


def _with_linear_head(own: Any, is_causal: bool, head: str) -> type:
    """Runs the model's whole `forward`, and classifies what reaches its output embeddings: a whole
    text at a causal LM's last token, or else at the first. Rows are padded on the right."""

    class Classifier(transformers.PreTrainedModel):  # type: ignore[misc]
        base_model_prefix = "lm"
        _supports_sdpa = own._supports_sdpa

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.lm = own(config)
            width = self.lm.get_output_embeddings().in_features
            self.score = torch.nn.Linear(width, config.num_labels)
            self.post_init()

        def forward(self, input_ids: Any, attention_mask: Any = None, **inputs: Any) -> Any:
            used = torch.ones_like(input_ids) if attention_mask is None else attention_mask
            if not is_causal or "attention_mask" in inspect.signature(own.forward).parameters:
                inputs["attention_mask"] = used
            seen = []

            def keep(_: Any, arguments: tuple[Any, ...]) -> Any:
                seen.append(arguments[0])
                return arguments[0][:, :1]  # Nothing reads the vocabulary's logits.

            with self.lm.get_output_embeddings().register_forward_pre_hook(keep):
                unread = self.lm(input_ids=input_ids, **inputs).logits
            states = seen[-1]
            if head == "ForSequenceClassification":
                last = (used * torch.arange(used.shape[1], device=used.device)).argmax(1)
                states = states[
                    torch.arange(len(used), device=used.device), last if is_causal else 0
                ]
            # DDP wants a gradient for every weight.
            logits = self.score(states) + unread[..., :0].sum()
            if head == "ForQuestionAnswering":
                starts, ends = logits.unbind(-1)
                return QuestionAnsweringModelOutput(start_logits=starts, end_logits=ends)
            return SequenceClassifierOutput(logits=logits)

    return Classifier


def export(name: str, is_causal: bool, sources: dict[str, list[str]]) -> None:
    """Define the classes that `auto_map` in config.json names."""
    sys.meta_path.append(importer := _Importer(sources))
    own = getattr(importlib.import_module(f"{importer.package}.__plugin__"), name)
    stock = stock_ancestor(own)

    def define(title: str, base: Any, **fields: Any) -> type:
        # transformers saves the file in which a class is defined.
        globals()[title] = type(title, (base,), {"__module__": __name__, **fields})
        return globals()[title]  # type: ignore[no-any-return]

    config = define(f"{name}Config", own.config_class, __init__=own.config_class.__init__)
    define(name, own, config_class=config)
    for head, mapping in HEADS.items():
        heads = getattr(transformers, mapping)
        # Only the stock `forward` is known to do nothing outside the body.
        if stock and own.forward is stock.forward and stock.config_class in heads:
            classifier = _with_stock_head(own, heads[stock.config_class])
        else:
            classifier = _with_linear_head(own, is_causal, head)
        define(f"{name}{head}", classifier, config_class=config)
