"""An exported model as MLflow's transformers flavour, which `mlflow models serve` can build an environment for."""

import json
from datetime import UTC, datetime
from pathlib import Path

import yaml

from stepwell.records import files
from stepwell.records.schema import Commit

_TEXT_PIPELINE = {"task": "text-generation", "instance_type": "TextGenerationPipeline"}
_IMAGE_PIPELINE = {
    "task": "image-text-to-text",
    "instance_type": "ImageTextToTextPipeline",
    "processor_type": "AutoProcessor",
}


def write_flavor(model: Path, folder: Path, versions: dict[str, str], commit: Commit, *, takes_images: bool) -> None:
    """Writes the files itself, because `mlflow.transformers.save_model` imports torch and copies the weights.

    The same run always gives the same bytes, so that a stored copy can be checked against them.
    """
    from mlflow.models import Model
    from mlflow.models.signature import ModelSignature
    from mlflow.types import ColSpec, Schema

    files.link_tree(model, folder / "model")
    for component in ("tokenizer", *["processor"] * takes_images):
        _link_small_files(model, folder / "components" / component)
    _write_environment(folder, versions, takes_images)
    created = datetime.fromtimestamp(commit.time, UTC).replace(tzinfo=None)
    description = Model(utc_time_created=created, model_uuid=None, mlflow_version=versions["mlflow"])
    config = json.loads((model / "config.json").read_bytes())
    description.add_flavor(
        "transformers",
        transformers_version=versions["transformers"],
        **(_IMAGE_PIPELINE if takes_images else _TEXT_PIPELINE),
        pipeline_model_type=config["architectures"][0],
        source_model_name="",
        model_binary="model",
        torch_dtype=f"torch.{config.get('dtype') or 'float32'}",
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
    )
    if not takes_images:  # MLflow's server can't call a pipeline that takes both images and text
        # Without a signature, the server turns a request's texts into an array, which the flavour refuses.
        description.signature = ModelSignature(Schema([ColSpec("string")]), Schema([ColSpec("string")]))
        description.add_flavor(
            "python_function",
            loader_module="mlflow.transformers",
            python_version=versions["python"],
            env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        )
    description.save(str(folder / "MLmodel"))


def _link_small_files(model: Path, component: Path) -> None:
    component.mkdir(parents=True)
    for file in model.iterdir():
        if file.is_file() and file.suffix != ".safetensors":
            files.link_or_copy(file, component / file.name)
    if (templates := model / "additional_chat_templates").is_dir():
        files.link_tree(templates, component / templates.name)


def _write_environment(folder: Path, versions: dict[str, str], takes_images: bool) -> None:
    # PyPI has no local versions, such as torch's "+cpu".
    packages = [f"{name}=={versions[name].partition('+')[0]}" for name in ("mlflow", "torch", "transformers")]
    packages += ["pillow", "torchvision"] * takes_images  # torch's version decides torchvision's
    (folder / "requirements.txt").write_text("".join(f"{package}\n" for package in packages))
    python = versions["python"]
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": packages}],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump(virtualenv))
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
