"""`fit`, `predict` and `export`, on tiny backbones in local folders."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from commands import accuracy, contents, train
from oracle import perturb
from PIL import Image
from torch.testing import assert_close

from mate_plugin import wrap_backbone
from mate_plugin.classifier import FILE
from mate_plugin.reference import Batch, labelled_photos, load_backbone, load_classifier, load_run
from mate_plugin.reference.cli import main
from mate_plugin.reference.evaluation.compare import Protocol, TrainedRun

NAMES = ["=2+3", "crème, brûlée", "x;@y"]
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}


def run(*words):
    main(list(map(str, words)))


def write_photos(root, each, seed):
    rng = np.random.default_rng(seed)
    for channel, name in enumerate(NAMES):
        (root / name).mkdir(parents=True)
        for number in range(each):
            pixels = 60 + 120 * np.eye(3)[channel] + rng.integers(60, size=(40, 50, 3))
            Image.fromarray(pixels.astype("uint8")).save(root / name / f"{number}.png")
    return root


def save_backbone(kind, folder):
    if kind == "timm":
        model = timm.create_model("test_resnet")
        model.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3)}
        timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
        return model.eval()
    t, tiny = transformers, TINY | {"image_size": 32, "intermediate_size": 32}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = {
        "dinov2": lambda: t.Dinov2Model(t.Dinov2Config(**TINY, image_size=32)),
        "vit classifier": lambda: t.ViTForImageClassification(t.ViTConfig(**tiny)),
        "clip": lambda: t.CLIPModel(t.CLIPConfig(vision_config=tiny, text_config=text)),
        "beit": lambda: t.BeitForImageClassification(t.BeitConfig(**tiny)),
        "mae": lambda: t.ViTMAEModel(t.ViTMAEConfig(**tiny)),
        "resnet": lambda: t.ResNetModel(t.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])),
    }[kind]()
    model.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    t.BitImageProcessor(**sizes, image_mean=[0.1, 0.2, 0.3]).save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With `photos`, `new` ones, a `backbone`, and the `model` that is fitted from them."""
    home = tmp_path_factory.mktemp("home")
    torch.manual_seed(0)
    save_backbone("dinov2", home / "backbone")
    write_photos(home / "new", 4, seed=1)
    fit(write_photos(home / "photos", 3, seed=0), home / "model", home / "backbone")
    return home


def fit(photos, out, backbone):
    run("fit", photos, "--out", out, "--backbone", backbone, "--steps", 2)


def rows_in(capsys):
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def assert_right(capsys, model, new):
    capsys.readouterr()
    run("predict", model, new)
    rows = rows_in(capsys)
    assert [row["label"].lstrip("'") for row in rows] == labelled_photos(new)[1]
    assert [Path(row["path"]) for row in rows] == labelled_photos(new)[0]
    return rows


@pytest.mark.parametrize("kind", ["timm", "dinov2", "vit classifier", "beit", "clip", "resnet"])
def test_each_kind_of_folder_gives_its_own_features_and_a_model_that_stands_alone(
    kind, home, tmp_path, capsys
):
    original, files = save_backbone(kind, tmp_path / "b"), labelled_photos(home / "new")[0]
    backbone, preprocess = load_backbone(tmp_path / "b")
    images = preprocess.read(files)
    expected = {
        "timm": lambda: original.forward_head(original.forward_features(images), pre_logits=True),
        "vit classifier": lambda: original.vit(images).last_hidden_state[:, 0],
        "beit": lambda: original.beit(images).pooler_output,
        "clip": lambda: original.vision_model(images).pooler_output,
    }.get(kind, lambda: original(images).pooler_output.flatten(1))()
    assert_close(backbone(images), expected)
    assert preprocess.size == 32 and preprocess.mean[0] == pytest.approx(25.5)
    if kind != "timm":
        theirs = transformers.AutoImageProcessor.from_pretrained(tmp_path / "b")
        assert_close(
            images,
            theirs(list(map(Image.open, files)), return_tensors="pt").pixel_values,
            atol=1e-3,
            rtol=0,
        )
    fit(home / "photos", tmp_path / "model", tmp_path / "b")
    assert "Estimated accuracy: 100% (95% interval 70% to 100%)" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "b")
    assert_right(capsys, tmp_path / "model", home / "new")


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    save_backbone("mae", tmp_path)
    backbone, images = load_backbone(tmp_path)[0], torch.randn(2, 3, 32, 32)
    assert_close(backbone(images), backbone(images))


def test_preprocessing_that_cannot_be_followed_is_refused(tmp_path):
    save_backbone("dinov2", tmp_path)
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path)  # which gives BGR
    with pytest.raises(ValueError, match="RGB"):
        load_backbone(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(ValueError, match="AutoImageProcessor"):
        load_backbone(tmp_path)


def test_the_model_opens_in_python(home):
    (classifier, preprocess), (files, labels) = (
        load_classifier(home / "model"),
        labelled_photos(home / "new"),
    )
    assert classifier.predict(preprocess.read(files)).tolist() == labels


def test_an_adapter_from_save_pretrained_is_used(home, tmp_path):
    model, images = save_backbone("dinov2", tmp_path), torch.randn(4, 3, 32, 32)
    net = perturb(wrap_backbone(model, images, select="pooler_output"))
    net.save_pretrained(tmp_path)
    again, labels = load_backbone(tmp_path)[0], [0, 0, 1, 1]
    expected = net(images, task=net.embed_task(images, labels)).pooler_output
    assert_close(again(images, task=again.embed_task(images, labels)), expected)


@pytest.mark.parametrize("variant", ["mate", "plain", "blind"])
def test_a_run_opens_and_serves_as_a_backbone(variant, data, home, tmp_path, capsys):
    folder = train(data, tmp_path / "run", f"--variant {variant} --lr 0.01")
    shutil.copy(folder.checkpoint("final", "latest"), folder.checkpoint("final", "best"))
    model = TrainedRun(str(folder.path), torch.device("cpu"))
    source, rows = model.episodes(Protocol(shot=2, episodes=2))
    net, preprocess, head = load_run(folder.path)
    support, labels, query, _ = batch = Batch.of(preprocess(source.images[rows]), 2)
    found = net(query, support_images=support, support_labels=labels)
    expected = model.network.episode(Batch.of(source.preprocess(source.images[rows]), 2))[0]
    assert_close(
        head(found.query, found.support, batch.support_labels), expected, atol=1e-3, rtol=1e-3
    )
    fit(home / "photos", tmp_path / "model", folder.path)
    assert_right(capsys, tmp_path / "model", home / "new")


def test_train_takes_the_same_names(data, home, tmp_path, capsys):
    shutil.copytree(home / "backbone", tmp_path / "b")
    first = train(data, tmp_path / "first", f"--backbone {tmp_path / 'b'} --freeze")
    score, images = accuracy(capsys, first.path), torch.randn(2, 3, 32, 32)
    shutil.rmtree(tmp_path / "b")
    assert accuracy(capsys, first.path) == score
    second = train(data, tmp_path / "second", f"--backbone {first.path} --freeze")
    for folder in (first, second):
        found = load_run(folder.path).net(images, task=None)
        assert_close(found, load_backbone(home / "backbone")[0](images))


def test_two_classes_of_one_photo_are_enough(home, tmp_path, capsys):
    shutil.rmtree(write_photos(tmp_path / "photos", 1, seed=2) / NAMES[0])
    fit(tmp_path / "photos", tmp_path / "model", home / "backbone")
    assert "none can be held out" in capsys.readouterr().out
    assert_right(capsys, tmp_path / "model", tmp_path / "photos")


def test_deep_photos_keep_the_levels_that_were_fitted(home, tmp_path, capsys):
    for name, value in (("bright", 3000), ("dim", 200)):  # on its own, 200 would pass for 8 bits
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(np.full((40, 40), value, "uint16")).save(tmp_path / f"photos/{name}/0.png")
    fit(tmp_path / "photos", tmp_path / "model", home / "backbone")
    assert_right(capsys, tmp_path / "model", tmp_path / "photos")


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(home, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    (write_photos(tmp_path / "bad", 1, seed=0) / NAMES[0] / "cut.jpg").write_bytes(b"\xff\xd8")
    before = contents(home) | contents(tmp_path)
    photos, backbone, new = home / "photos", home / "backbone", tmp_path / "new"
    for words, cause in (
        ((photos, home / "model", backbone), "not empty"),
        ((photos, tmp_path / "model.onnx", backbone), "not empty"),
        ((photos, tmp_path / "model.onnx" / "below", backbone), "cannot be written"),
        ((photos, photos / "model", backbone), "outside the photos"),
        ((photos / NAMES[0], new, backbone), "is in no class"),
        ((tmp_path / "bad", new, backbone), "cut.jpg"),
        ((tmp_path / "absent", new, backbone), "no folder"),
        ((photos, new, "conv4"), "no pretrained weights"),
        ((photos, new, "resnet81"), "timm has no model"),
        ((photos, new, tmp_path / "bad"), "no config.json"),
    ):
        with pytest.raises(SystemExit, match=cause):
            fit(*words)
    for name, cause in (("model.onnx", "exists"), ("model.tflite", "must end in")):
        with pytest.raises(SystemExit, match=cause):
            run("export", home / "model", tmp_path / name)
    assert contents(home) | contents(tmp_path) == before and not new.exists()


def test_offline_or_without_an_extra_one_message_gives_the_cure(home, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(SystemExit, match=r"dinov2-small could not be loaded.*local folder"):
        run("fit", home / "photos", "--out", tmp_path / "model")
    for module, extra in (("onnxscript", "onnx"), ("transformers", "photos")):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(SystemExit, match=rf"\[{extra}\] extra"):
            run("export", home / "model", tmp_path / "model.onnx")


def test_unreadable_photos_are_named_and_the_others_predicted(home, tmp_path, capsys):
    folder = write_photos(tmp_path / "new", 4, seed=3)
    (folder / NAMES[1] / "2.png").write_bytes(b"not an image")
    (folder / "link.jpg").symlink_to(tmp_path / "gone")
    (folder / "notes.txt").write_text("not an image, and not named as one")
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="4 of the inputs"):
        run("predict", home / "model", tmp_path / "absent.jpg", folder, tmp_path / "empty")
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 1 + 11
    assert all(name in err for name in ("absent.jpg", "2.png", "link.jpg", "empty holds no"))


def test_names_stay_text_in_a_spreadsheet(home, capsys, monkeypatch):
    monkeypatch.chdir(home / "new")
    run("predict", home / "model", *(f"{name}/0.png" for name in NAMES))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "path,label,probability"
    starts = [
        "./=2+3/0.png,'=2+3,",
        '"crème, brûlée/0.png","crème, brûlée",',
        '"x;@y/0.png","x;@y",',
    ]
    assert all(map(str.startswith, lines[1:], starts)) and len(lines) == 4


def test_predict_writes_before_it_has_read_everything(home, tmp_path, capsys, monkeypatch):
    module, written = sys.modules["mate_plugin.reference.photos.predict"], []
    read = module.read_rgb
    monkeypatch.setattr(module, "_write_row", lambda *row: written.append(row))
    monkeypatch.setattr(
        module, "read_rgb", lambda *a: ahead.append(len(ahead) - len(written)) or read(*a)
    )
    ahead = []
    run("predict", home / "model", write_photos(tmp_path, 20, seed=4))
    assert len(written) == 60 and max(ahead) < 16


WITHOUT_THE_LIBRARY = """
import json, sys
sys.modules["mate_plugin"] = sys.modules["transformers"] = None
import numpy as np
from PIL import Image, ImageOps

if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    about = session.get_modelmeta().custom_metadata_map
    call = lambda x: session.run(None, {"images": x})[0]
else:
    import torch
    about = {"classes": "", "side": ""}
    module = torch.export.load(sys.argv[1], extra_files=about).module()
    call = lambda x: module(torch.tensor(x)).numpy()
side, classes = int(about["side"]), json.loads(about["classes"])
images = np.stack([ImageOps.fit(Image.open(file), (side, side)) for file in sys.argv[2:]])
rows = [*call(images[:1]), *call(images[1:])]
print(json.dumps([(classes[row.argmax()], float(row.max())) for row in rows]))
"""


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
def test_an_export_agrees_without_this_library(name, home, tmp_path, capsys):
    rows = assert_right(capsys, home / "model", home / "new")
    run("export", home / "model", tmp_path / name)
    command = [sys.executable, "-c", WITHOUT_THE_LIBRARY, tmp_path / name]
    found = json.loads(subprocess.check_output([*command, *(row["path"] for row in rows)]))
    assert [label for label, _ in found] == labelled_photos(home / "new")[1]
    assert [p for _, p in found] == pytest.approx([float(r["probability"]) for r in rows], abs=1e-3)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_later_format_is_refused(home, tmp_path):
    header, state = FILE.read(home / "model" / "classifier.safetensors")
    assert header["format_version"] == 1
    FILE.write(tmp_path / "classifier.safetensors", header | {"format_version": 2}, state)
    with pytest.raises(SystemExit, match="Upgrade"):
        run("predict", tmp_path, home / "new")
