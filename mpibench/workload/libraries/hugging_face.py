"""`--model hf:NAME`. Only the model's config is fetched, and no code from the hub is run."""

# ruff: noqa: E402
import copy
import hashlib
import json
import os
import sys
from functools import partial
from typing import Any

# With this package, transformers would download and run kernels that a config or an architecture names.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or every rank would print each notice

import transformers
from transformers.models.auto import modeling_auto

from mpibench.base.user_files import read_text
from mpibench.errors import BadInput
from mpibench.workload.definition import Recipe, Workload
from mpibench.workload.libraries import IMAGE_RECIPE, LibraryModel, local_config, one_line
from mpibench.workload.libraries.hub import fetch_config
from mpibench.workload.tasks import Classification, LanguageModelling

_USUAL_CONTEXT, _MOST_LAYERS = 1024, 10_000
_NOT_OF_THE_ARCHITECTURE = ("_name_or_path", "transformers_version", "auto_map", "dtype", "torch_dtype")


def load(name: str) -> LibraryModel:
    path = local_config(f"hf:{name}")
    config, digest = _parse(read_text(path or fetch_config(name)), name)
    label = (
        f"hf:{(path.parent.resolve().name if path.name == 'config.json' else path.stem) if path else name}"
    )
    kind, stated = config.model_type, config.architectures or []
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    # An encoder such as BERT has a causal head too, but would see the token that it must predict.
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(
        config, "is_decoder", False
    )
    if causal and not (is_encoder or config.is_encoder_decoder):
        return LibraryModel(label, _language_model(config), digest)
    if kind in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return LibraryModel(label, _image_classifier(config), digest)
    raise BadInput(
        f"{name} is a {next(iter(stated), kind)}, and hf: takes only causal language models and image "
        "classifiers. Measure your own script for it with `mpibench record`."
    )


def _parse(text: str, name: str) -> tuple[Any, str]:
    """Not by AutoConfig.from_pretrained, which may follow the config to further files and code."""
    try:
        given = {key: value for key, value in json.loads(text).items() if key not in _NOT_OF_THE_ARCHITECTURE}
        if not (kind := given.get("model_type")):
            raise BadInput(f"the config of {name} has no model_type.")
        if kind not in transformers.CONFIG_MAPPING:
            raise BadInput(
                f"transformers {transformers.__version__} has no architecture '{kind}', which {name} needs. "
                "mpibench never runs code from a hub. A newer transformers may have it."
            )
        if any(isinstance(n, int) and n > _MOST_LAYERS for key, n in given.items() if "layer" in key):
            raise BadInput(f"{name} has more layers than the limit of {_MOST_LAYERS:,}.")
        config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(given))
    except BadInput:
        raise
    except json.JSONDecodeError as error:
        raise BadInput(f"the config of {name} is not valid JSON: {error}.") from None
    except Exception as error:  # transformers validates with exceptions of many kinds
        raise BadInput(f"the config of {name} cannot be read: {one_line(error)}.") from None
    return config, hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:12]


def _language_model(config: Any) -> Any:
    text = config.get_text_config()
    if not (isinstance(text.vocab_size, int) and text.vocab_size > 1):
        raise ValueError(f"vocab_size is {text.vocab_size}")
    text.use_cache, longest = False, max(0, getattr(text, "max_position_embeddings", None) or 0)

    def workload(context: int = min(longest or _USUAL_CONTEXT, _USUAL_CONTEXT)) -> Workload:
        if 0 < longest < context:
            raise BadInput(f"this model takes a context of at most {longest:,} tokens. Lower --size context.")
        recipe = Recipe(
            optimizer="adamw",
            lr=3e-4,
            beta2=0.95,
            weight_decay=0.1,
            clip_norm=1,
            batch_size=max(1, _USUAL_CONTEXT // context),
            base_batch_size=16,
            lr_scaling="sqrt",
            gpu_batch_size=4,
            gpu_steps=50,
        )
        network = partial(_build, transformers.AutoModelForCausalLM, config)
        return Workload(LanguageModelling(text.vocab_size, context), network, recipe)

    return workload


def _image_classifier(config: Any) -> Any:
    side = getattr(config, "image_size", 224)

    def workload(
        resolution: int = side if isinstance(side, int) else side[0], classes: int = config.num_labels
    ) -> Workload:
        sized = copy.deepcopy(config)
        sized.num_labels, sized.image_size = classes, resolution
        task = Classification((resolution, resolution, getattr(config, "num_channels", 3)), classes)
        return Workload(
            task, partial(_build, transformers.AutoModelForImageClassification, sized), IMAGE_RECIPE
        )

    return workload


def _build(auto_class: Any, config: Any) -> Any:
    """Builds it in fp32, and with the library's own attention, whatever the config asks for."""
    return auto_class.from_config(
        config, trust_remote_code=False, dtype="float32", attn_implementation=None
    ).train()
