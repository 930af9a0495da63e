import json
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import conceptry as api
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.folders import read_folders
from conceptry.shards.sources.relabel import read_relabelled
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing import features, split_writer, writer
from conceptry.shards.writing.folder import EMBEDDINGS
from conceptry.trainer.annotation.annotate import Options, annotate
from conceptry.trainer.annotation.calibration import calibrate
from conceptry.trainer.annotation.phrases import Cutoffs, read_phrases
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.backbones.clip import Clip, clip_name
from conceptry.trainer.bench.annotate import benchmark_annotate
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.inference.export import export
from conceptry.trainer.report.page import write_report
from conceptry.utils.errors import UserError
from tests.running import blocks, conceptry, run
from tests.trainer.cli.commands import run_in_process
from tests.trainer.report.making import page_text, read_table

KEPT = ["red paint", "green paint", "blue paint", "stripes"]
LINES = [*KEPT, "crimson paint", "a tractor", "Tomatos", "a green frog", "The Red paint"]


@pytest.fixture(scope="module")
def shards(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with patch.object(split_writer, "SHARD_SAMPLES", 16):
        writer.write_shards(read_folders(photos, TableOptions()), folder, workers=1, progress=False)
    return folder


@pytest.fixture
def annotated(shards, clip, tmp_path):
    def make(lines=KEPT, data=shards, out="out", **changes):
        (tmp_path / "phrases.txt").write_text("\n".join(lines))
        options = replace(Options(str(clip), cutoffs=Cutoffs(least_score=0.25), progress=False), **changes)
        annotate(str(data), tmp_path / "phrases.txt", tmp_path / out, options)
        return ShardSet(tmp_path / out)

    return make


def striped(split):
    return np.array([int(name.split("/")[1].removesuffix(".png")) % 2 == 0 for name in split.names])


def test_scores_are_open_clips_cosines_standardised_on_the_training_split(annotated, clip, photos, shards):
    import open_clip

    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{clip}")
    made = annotated()
    stored, model = made.everything(), model.double().eval()
    with torch.no_grad():
        pixels = torch.stack([preprocess(Image.open(photos / name)) for name in stored.names]).double()
        cosines = (
            model.encode_image(pixels, True) @ model.encode_text(open_clip.tokenize(KEPT, 12), True).T
        ).numpy()
    training = cosines[: len(made.split("train"))]
    assert stored.concepts == pytest.approx((cosines - training.mean(0)) / training.std(0), abs=1 / 127)
    before, ids = ShardSet(shards).everything(), np.arange(120)
    assert (list(stored.names), stored.payloads(ids)) == (list(before.names), before.payloads(ids))
    assert stored.labels.tolist() == before.labels.tolist()
    assert {concept.kind for concept in made.manifest.concepts} == {"continuous"}


def test_each_dropped_phrase_has_its_reason(annotated):
    record = annotated(LINES).manifest.annotator
    assert list(record.phrases) == KEPT
    assert {phrase: reason.partition(" (")[0] for phrase, reason in record.dropped.items()} == {
        "crimson paint": "repeats 'red paint'",
        "a tractor": "is shown by no image",
        "Tomatos": "repeats the class 'Tomato'",
        "a green frog": "repeats the class '002.Green_frog'",
        "The Red paint": "repeats 'red paint'",
    }
    assert len(annotated(LINES[:6], out="all", cutoffs=Cutoffs(1, -1)).manifest.concepts) == 6


def test_a_failure_keeps_the_embeddings_and_a_finished_folder_is_left_alone(annotated, tmp_path):
    with pytest.raises(UserError, match=r"No phrase is left\.\n  'a tractor' is shown by no image"):
        annotated(["a tractor"])
    with patch.object(features, "_encoded", side_effect=AssertionError):
        first = annotated(features=True)
        assert [path.name for path in (tmp_path / "out").glob(".*")] == []
        with patch.object(Clip, "__init__", side_effect=AssertionError):
            assert annotated(features=True).manifest == first.manifest
            with pytest.raises(UserError, match="other data, phrases or options"):
                annotated(KEPT[:2], features=True)
        other = annotated(["stripes"], data=tmp_path / "out", out="other").everything()
    assert other.concepts[:, 0].tolist() == first.everything().concepts[:, 3].tolist()


def test_another_backbones_features_stay_and_so_does_the_record(annotated, shards, tmp_path):
    tiny = BackboneConfig(name="tiny"), Preprocessing(image_size=8)
    embed(str(shards), tmp_path / "tiny", *tiny)
    after, on_images = annotated(data=tmp_path / "tiny"), annotated(out="images")
    before = embed(str(tmp_path / "images"), tmp_path / "before", *tiny)
    assert after.manifest.features.extractor == before.features.extractor
    assert after.everything().concepts.tolist() == on_images.everything().concepts.tolist()
    (tmp_path / "t.csv").write_text("image,split\nsky/0.png,val\n")
    source = read_relabelled(after, [tmp_path / "t.csv"], TableOptions())
    relabelled = writer.write_shards(source, tmp_path / "relabelled", progress=False)
    assert before.annotator == on_images.manifest.annotator
    assert relabelled.annotator == after.manifest.annotator


def test_a_few_labels_calibrate_their_phrases(annotated, shards, tmp_path, caplog):
    stored = ShardSet(shards)
    names, truth = stored.split("train").names[:20], striped(stored.split("train"))[:20]
    rows = [f"{name},{'yes' if present else 'no'}," for name, present in zip(names, truth, strict=True)]
    rows += [f"{stored.split('val').names[0]},,yes", f"{stored.split('test').names[0]},yes,yes"]
    (table := tmp_path / "mine.csv").write_text("\n".join(["image,Is striped,a tractor", *rows]))
    lines = ["red paint", "is_striped = stripes", "a tractor"]
    soft, hard = annotated(lines, labels=table), annotated(lines, labels=table, binary=True, out="hard")
    assert [concept.kind for concept in soft.manifest.concepts] == ["continuous", "binary", "continuous"]
    assert {
        name: tuple(dict(agreement).values()) for name, agreement in soft.manifest.annotator.agreement.items()
    } == {
        "is_striped": (20, truth.sum(), 1, 1),
        "a tractor": (1, 1, None, None),
    }
    assert "These lack them: a tractor." in caplog.text
    test = hard.split("test")
    assert np.abs(soft.split("test").concepts[:, 1] - striped(test)).max() < 0.25
    assert test.concepts[:, 1].tolist() == striped(test).tolist()
    assert test.concepts[:, 0].tolist() == [name.startswith("Tomato") for name in test.names]
    with pytest.raises(UserError, match=r"'is_striped' names no phrase"):
        annotated(labels=table, out="other")
    # Stored labels calibrate as a table's do, but a model's own never.
    source = read_relabelled(stored, [table], TableOptions(blank="unknown"))
    writer.write_shards(source, tmp_path / "mine", progress=False)
    assert annotated(lines, tmp_path / "mine", "again").manifest.fingerprint == soft.manifest.fingerprint
    assert annotated(lines, tmp_path / "hard", "twice").manifest.annotator.agreement == {}


def test_the_test_splits_labels_choose_no_phrase(annotated, photos, tmp_path):
    source = read_folders(photos, TableOptions(split="test"))
    mixed = [replace(sample, label=at % 3) for at, sample in enumerate(source.samples)]
    dropped = []
    for name, samples in ("true", source.samples), ("mixed", mixed):
        writer.write_shards(replace(source, samples=samples), tmp_path / name, workers=1, progress=False)
        cutoffs = Cutoffs(similarity=0.5, least_score=0.25)
        after = annotated(LINES, tmp_path / name, f"{name}-out", cutoffs=cutoffs)
        dropped.append(after.manifest.annotator.dropped)
    assert dropped[0] == dropped[1] != {}


def test_only_its_own_embeddings_are_removed(annotated, tmp_path):
    assert not (Path(annotated().location) / EMBEDDINGS).exists()
    (tmp_path / "out" / EMBEDDINGS).mkdir()
    (note := tmp_path / "out" / EMBEDDINGS / "mine.txt").write_text("mine")
    annotated()
    assert note.read_text() == "mine"


def test_calibration_is_platts():
    random = np.random.default_rng(0)
    scores = random.normal(size=60)
    labels = np.where(np.arange(60) < 40, scores + random.normal(size=60) > 0.5, np.nan)
    found, agreement = calibrate(torch.tensor(scores), torch.tensor(labels))
    ones = labels[:40].sum()
    targets = np.where(labels[:40], (ones + 1) / (ones + 2), 1 / (42 - ones))
    reference = LogisticRegression(C=1e12, tol=1e-10).fit(
        np.tile(scores[:40], 2)[:, None], np.repeat([1, 0], 40), np.r_[targets, 1 - targets]
    )
    assert found.numpy() == pytest.approx(reference.predict_proba(scores[:, None])[:, 1], abs=1e-5)
    assert agreement.auroc == pytest.approx(roc_auc_score(labels[:40], scores[:40]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_list_as_people_save_it(tmp_path, encoding):
    text = '# parts\r\n\r\n1. a  café au lait coat \r\n- "fur",\r\n• tail = a long tail\r\n3 legs'
    (tmp_path / "p.txt").write_bytes(text.encode(encoding))
    if named := encoding == "cp1252" and encoding:
        with pytest.raises(UserError, match=r"line 3: the byte 0xe9 .*--encoding"):
            read_phrases(tmp_path / "p.txt")
    assert read_phrases(tmp_path / "p.txt", named or None) == [
        ("a café au lait coat",) * 2,
        ("fur", "fur"),
        ("tail", "a long tail"),
        ("3 legs", "3 legs"),
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["# nothing"], "holds no phrase"),
        (["fur", "tail ="], "line 2: 'tail =' is neither"),
        (["a = fur", "A = tail"], "line 2: 'A' names another phrase on line 1"),
        (["very " * 11], "past the limit of 12 tokens"),
        ([f"p{at}" for at in range(50_001)], "past the limit of 50,000"),
    ],
)
def test_bad_lists_are_refused_before_any_image_is_read(annotated, tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        annotated(lines)
    assert not (tmp_path / "out").exists()


def test_model_names_and_missing_weights(annotated, clip, tmp_path):
    repository = "timm/vit_base_patch32_clip_224.openai"
    assert {clip_name(name) for name in ("ViT-B-32/openai", f"hf-hub:{repository}")} == {repository}
    (tmp_path / "bare").mkdir()
    shutil.copy(clip / "open_clip_config.json", tmp_path / "bare")
    for model, message in [
        ("ViT-B-32", "ViT-B-32/TAG.*openai"),
        ("clip", "neither a folder"),
        ("nobody/nothing", "conceptry fetch backbone.name=open_clip:nobody/nothing"),
        (str(tmp_path / "bare"), "could not be loaded"),  # open_clip would go on with random weights
    ]:
        with pytest.raises(UserError, match=message):
            annotated(model=model)


def test_a_tokenizer_that_is_not_installed_is_named(annotated, clip, tmp_path, monkeypatch):
    file = shutil.copytree(clip, tmp_path / "siglip") / "open_clip_config.json"
    config = json.loads(file.read_text())
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = "timm/ViT-B-16-SigLIP"
    file.write_text(json.dumps(config))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        annotated(model=str(file.parent))


def test_leaving_out_the_padding_changes_no_embedding(clip):
    loaded = Clip(str(clip))
    tokens = loaded.tokens(["a long striped tail!", "fur", "red paint"])
    short = loaded.embed_texts(tokens, torch.device("cpu"), lambda count: None)
    assert short == pytest.approx(loaded.model.encode_text(tokens, True).detach(), abs=1e-6)


def test_phrases_are_read_in_the_precision_asked_for(annotated, shards):
    embedded = annotated(out="embedded", features=True).location
    exact, fast = (
        annotated(data=embedded, out=name, precision=name).everything().concepts for name in ("fp32", "bf16")
    )
    assert 0 < np.abs(exact - fast).mean() < 1 / 64


def test_the_four_commands_of_the_manual(photos, clip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(clip, "clip")
    (tmp_path / "photos").symlink_to(photos)
    (tmp_path / "phrases.txt").write_text("\n".join([*KEPT[:3], "<b>x</b> = stripes", "Tomato"]))
    extras = [[], ["--model", "clip", "--least-score=0.25"], ["model.head_concepts=1"], []]
    for line, more in zip(blocks("docs/phrases.md", "sh")[0].splitlines(), extras, strict=True):
        run_in_process([*line.split()[1:], *more])
    run_in_process(["inspect", "data/phrases"])
    printed = " ".join(capsys.readouterr().out.split())
    assert printed.count("model-labelled, by") == 3
    assert printed.count("'Tomato' repeats the class 'Tomato'") == 2
    report = write_report(["runs/phrases-cbm"])
    assert "These concepts are model-labelled, by clip" in page_text(report.page)
    assert tmp_path.name not in page_text(report.page)
    assert "<b>x" not in report.page.read_text().partition("<script")[0]
    (head,), (name,) = read_table(report, "head"), tmp_path.rglob("weights-*.csv")
    assert (head["Effective concepts"], head["Head alone"]) == ("1", "1")
    assert {"Class": "sky", "Concept": "blue paint"}.items() <= read_table(report, name.stem)[-1].items()
    # Where there is no connection, people point the model's config at a local tokenizer.
    config = json.loads(Path("clip/open_clip_config.json").read_text())
    config["model_cfg"]["text_cfg"]["hf_tokenizer_name"] = str(tmp_path / "tokenizer")
    Path("clip/open_clip_config.json").write_text(json.dumps(config))
    export("runs/phrases-cbm", tmp_path / "export")
    assert [
        file.name for file in Path("export").iterdir() if tmp_path.name.encode() in file.read_bytes()
    ] == []
    shutil.rmtree("clip")
    assert api.load("export").predict(photos / "sky/1.png").label == "sky"


@pytest.mark.parametrize("model", ["eecbm", "crbm", "codebook"])
def test_our_models_train_on_phrases(annotated, tmp_path, model):
    data = annotated(features=True, binary=model != "crbm").location
    keys = {"train.batch_size": 16, "train.epochs": 15}
    scores = run(f"digits-{model}", data, tmp_path / "run", keys).metrics()["test"]
    assert (scores["task_accuracy"], scores["labelled_by"] is None) == (1, False)


def test_the_benchmark_has_its_variants(clip):
    with patch("conceptry.trainer.bench.annotate.MANY", 150):
        rows = benchmark_annotate(str(clip), 4, "auto", 1)
    assert [row.variant for row in rows] == ["bare", "conceptry", "conceptry-150"]
    assert min(row.details["images_per_second"] for row in rows) > 0


@pytest.mark.slow
def test_ranks_take_up_a_stopped_job_and_write_what_one_process_does(annotated, shards, clip, tmp_path):
    whole, encoded, calls = annotated(out="whole"), features._encoded, []

    def until_the_third(*given):
        calls.append(signal.raise_signal(signal.SIGUSR1) if len(calls) == 2 else None)
        return encoded(*given)

    words = [shards, "--concepts", tmp_path / "phrases.txt", "--out", tmp_path / "out", "--model", clip]
    words = ["annotate", *map(str, words), "--least-score=0.25"]
    with patch.object(features, "_encoded", until_the_third):
        run_in_process(words, status=75)
    assert len(list(tmp_path.rglob("*.tar.npz"))) == 2
    printed = conceptry(*words, "--nproc", 2)
    assert "rank 0's share, of 2" in printed.stderr
    assert printed.stdout.count("holds 4 concepts for 120 images") == 1
    assert ShardSet(tmp_path / "out").manifest.splits == whole.manifest.splits


def test_shards_that_were_annotated_apart_are_not_scored_on_another_scale(annotated, shards, tmp_path):
    split = ShardSet(shards).split("train")
    samples = [
        api.Sample(name, data, label, np.zeros(0, np.float32), "test")
        for name, data, label in zip(
            split.names, split.payloads(np.arange(len(split))), split.labels.tolist(), strict=True
        )
    ]
    samples[0] = replace(samples[0], image=np.zeros((8, 8, 3), np.uint8))
    api.write_shards(api.Source("other", [], split.manifest.classes, samples), tmp_path / "other")
    trained = run(
        "digits-cbm", annotated().location, tmp_path / "run", {"train.batch_size": 8, "train.max_steps": 1}
    )
    with pytest.raises(UserError, match="annotated apart"):
        api.evaluate(trained.path, data=annotated(data=tmp_path / "other", out="apart").location)
