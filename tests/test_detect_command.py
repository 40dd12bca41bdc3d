"""`rcnn-family detect`, with a stand-in detector."""

import csv
import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
from helpers import read_tree, run_cli
from PIL import Image
from pycocotools.coco import COCO
from stand_ins import (
    BLUE_BOX,
    RED_BOX,
    ColorDetector,
    create_color_detector,
    create_scene,
    write_clip,
    write_scene,
)

import rcnn_family
from common.data import images
from common.data.load import load_dataset
from rcnn_family.api import models

BLANK = np.zeros((64, 96, 3), np.uint8)


@pytest.fixture
def detect(tmp_path, monkeypatch):
    """Run the command from in/ to out/, and return its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(*flags, source="in", **options):
        factory = partial(create_color_detector, **options)
        monkeypatch.setattr(models, "read_detector_factory", lambda *_, **__: factory)
        try:
            run_cli("detect", "run", source, "--out", "out", *flags)
        except SystemExit as stop:
            return stop.code
        return 0

    return run_command


def read_records(path="out/detections.json"):
    with open(path) as file:
        return json.load(file)


def list_outputs(tmp_path):
    paths = filter(lambda path: path.is_file(), (tmp_path / "out").rglob("[!.]*"))
    return sorted(path.relative_to(tmp_path / "out").as_posix() for path in paths)


def raise_on_blank_image(monkeypatch, error):
    detect_unfiltered = ColorDetector.detect_unfiltered

    def detect_or_raise(self, image):
        if not image.rgb.any():
            raise error
        return detect_unfiltered(self, image)

    monkeypatch.setattr(ColorDetector, "detect_unfiltered", detect_or_raise)


def test_default_output_is_drawn_copies_and_json(detect, tmp_path):
    for name in ("a/x.png", "b/x.png"):
        write_scene(tmp_path / "in" / name)
    write_clip(tmp_path / "in" / "clip.MTS")
    assert detect() == 0
    assert list_outputs(tmp_path) == ["clip.mp4", "detections.json", "x-2.jpg", "x.jpg"]


def test_record_has_the_documented_keys(detect, tmp_path):
    write_scene(tmp_path / "in" / "007.png")
    detect("--include-classes", "blue")
    source = {"image_id": 7, "file_name": "in/007.png", "width": 96, "height": 64}
    detection = {"category_id": 90, "category_name": "blue", "bbox": [56, 8, 24, 40], "score": 0.7}
    assert read_records() == [source | detection]


def test_video_records_have_frame_indices(detect, tmp_path):
    write_clip(tmp_path / "in" / "a.mkv", codec="ffv1")
    detect("--include-classes", "red")
    assert [record["frame"] for record in read_records()] == [0, 1, 2]


def test_image_ids_are_distinct_for_equal_numbers(detect, tmp_path):
    for name in ("007.png", "7.png", "7.jpg", "\u0667.png"):
        write_scene(tmp_path / "in" / name)
    detect()
    assert len({str(record["image_id"]) for record in read_records()}) == 4


def test_each_image_is_decoded_once(detect, tmp_path, monkeypatch):
    write_scene(tmp_path / "in" / "a.jpg")
    calls, convert = [], images._convert_to_rgb
    monkeypatch.setattr(images, "_convert_to_rgb", lambda *a: calls.append(a) or convert(*a))
    detect("--save-crops")
    assert len(calls) == 1


def test_skipped_files_and_pages_are_named(detect, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    page = Image.new("L", (9, 9))
    page.save(tmp_path / "in" / "pages.tif", save_all=True, append_images=[page])
    (tmp_path / "in" / "phone.HEIC").touch()
    (tmp_path / "in" / "pages.txt").touch()
    detect()
    messages = capsys.readouterr().err
    assert "phone.HEIC" in messages and "pages.tif has" in messages and ".txt" not in messages


@pytest.mark.parametrize("name", ["dangling.png", "text.png", "text.mp4", "memory.png"])
def test_failing_input_is_named_and_the_others_are_kept(
    detect, tmp_path, monkeypatch, capsys, name
):
    for stem in "az":
        write_scene(tmp_path / "in" / f"{stem}.png")
    if name == "dangling.png":
        (tmp_path / "in" / name).symlink_to("nothing")
    elif name == "memory.png":
        write_scene(tmp_path / "in" / name, BLANK)
        raise_on_blank_image(monkeypatch, MemoryError)
    else:
        (tmp_path / "in" / name).write_text("text")
    assert detect() == 2 and name in capsys.readouterr().err
    assert {record["image_id"] for record in read_records()} == {"a", "z"}


def test_image_too_long_for_jpeg_is_drawn_as_png(detect, tmp_path):
    write_scene(tmp_path / "in" / "a.png", np.zeros((4, 70_000, 3), np.uint8))
    assert detect() == 0 and "a.png" in list_outputs(tmp_path)


def test_interruption_keeps_the_detections_so_far(detect, tmp_path, monkeypatch):
    write_scene(tmp_path / "in" / "a.png")
    write_scene(tmp_path / "in" / "b.png", BLANK)
    raise_on_blank_image(monkeypatch, KeyboardInterrupt)
    assert detect() == 130 and len(read_records()) == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_partial_results_do_not_replace_complete_ones(detect, tmp_path, monkeypatch, error):
    for stem in "ab":
        write_scene(tmp_path / "in" / f"{stem}.png")
    detect()
    complete = read_tree(tmp_path / "out")
    write_scene(tmp_path / "in" / "b.png", BLANK)
    raise_on_blank_image(monkeypatch, error)
    detect("--include-classes", "red")
    assert all(path.read_bytes() == data for path, data in complete.items() if path.suffix)
    assert len(read_records("out/partial/detections.json")) == 1


def test_second_call_leaves_only_its_own_results(detect, tmp_path):
    detect(source=write_scene(tmp_path / "a.png"))
    detect(source=write_scene(tmp_path / "b.png"))
    assert list_outputs(tmp_path) == ["b.jpg", "detections.json"]


def test_input_that_links_into_the_output_is_refused(detect, tmp_path):
    detect(source=write_scene(tmp_path / "a.png"))
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jpg").symlink_to(tmp_path / "out" / "a.jpg")
    before = read_tree(tmp_path / "out")
    assert detect() == 2 and read_tree(tmp_path / "out") == before


def test_video_copy_that_cannot_be_written_is_an_error(detect, tmp_path, capsys):
    write_clip(tmp_path / "in" / "a.mkv", codec="ffv1", rgb=np.full((2, 20_000, 3), 255, np.uint8))
    assert detect() == 2 and "cannot write the video copy" in capsys.readouterr().err
    assert list_outputs(tmp_path) == ["detections.json"] and len(read_records()) == 9


def test_truncated_video_keeps_a_playable_copy(detect, tmp_path):
    from common.data.video import read_video

    path = write_clip(tmp_path / "in" / "a.mkv", range(0, 3000, 100), "ffv1")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert detect() == 2
    assert len(list(read_video(tmp_path / "out" / "a.mp4"))) == read_records()[-1]["frame"] + 1


@pytest.mark.parametrize(
    "flags",
    [["--threshold", 50], ["--threshold", "nan"], ["--include-classes", "cat"], ["--save-masks"]],
)
def test_invalid_flag_is_refused_before_anything_is_written(detect, tmp_path, flags):
    write_scene(tmp_path / "in" / "a.png")
    assert detect(*flags) == 2 and not (tmp_path / "out").exists()


@pytest.mark.parametrize("output_format", ["yolo", "voc", "coco"])
@pytest.mark.parametrize("flags", [[], ["--save-crops", "--save-masks"]])
def test_data_set_reads_back_as_the_detections(detect, tmp_path, output_format, flags):
    names = ["1.png", "1.jpg", "cam 1/1.png", "cam2/1.png", "test/é.b.png"]
    for name in names:
        write_scene(tmp_path / "in" / name)
    exif = Image.Exif()
    exif[0x0112] = 6
    write_scene(tmp_path / "in" / "rotated.png", np.rot90(create_scene()), exif=exif)
    write_scene(tmp_path / "in" / "blank.png", BLANK)
    write_clip(tmp_path / "in" / "clip.mkv", [0], "ffv1")
    classes = ["no", "green", "<猫> & b"]
    assert detect("--output-format", output_format, *flags, classes=classes, with_masks=True) == 0

    dataset = load_dataset(tmp_path / "out")
    assert {split: len(samples) for split, samples in dataset.splits.items()} == {"train": 8}
    for sample in dataset.splits["train"]:
        expected = {} if sample.path.stem == "blank" else {"no": RED_BOX, classes[2]: BLUE_BOX}
        boxes = zip(sample.labels, sample.boxes.round(2).tolist(), strict=True)
        assert {dataset.classes[label]: box for label, box in boxes} == expected


def test_data_set_keeps_subdirectories(detect, tmp_path):
    write_scene(tmp_path / "in" / "cam" / "a.png")
    detect("--output-format", "yolo")
    assert {"images/train/cam/a.png", "labels/train/cam/a.txt"} < set(list_outputs(tmp_path))


def test_pycocotools_reads_the_masks_of_the_coco_data_set(detect, tmp_path):
    write_scene(tmp_path / "in" / "a.png")
    detect("--output-format", "coco", with_masks=True)
    coco = COCO(tmp_path / "out" / "annotations" / "instances_train.json")
    assert coco.annToMask(coco.anns[1]).sum() == coco.anns[1]["area"] >= 32 * 16


def test_csv_lists_empty_images_and_escapes_formulas(detect, tmp_path):
    write_scene(tmp_path / "=in" / "a.png")
    write_scene(tmp_path / "=in" / "b.png", BLANK)
    detect("--output-format", "csv", source="=in", classes=["=1+1", "green", 'a,"b"'])
    with open("out/detections.csv", newline="") as file:
        rows = [(row["filename"], row["class"], row["xmax"]) for row in csv.DictReader(file)]
    assert rows == [
        ("'=in/a.png", "'=1+1", "40.00"),
        ("'=in/a.png", 'a,"b"', "80.00"),
        ("'=in/b.png", "", ""),
    ]


def test_crops_stay_inside_the_output_for_any_class_name(detect, tmp_path):
    write_scene(tmp_path / "in" / "a.png")
    detect("--save-crops", "--no-draw", classes=["../a", "green", "../A"])
    expected = ["crops/___A-2/a_1.jpg", "crops/___a/a_0.jpg", "detections.json"]
    assert list_outputs(tmp_path) == expected


def test_evaluate_scores_what_detect_wrote_for_any_names(detect, tmp_path):
    for index, name in enumerate(["cam1/1.png", "cam2/1.png", "007.png", "7.png", "7.jpg"]):
        write_scene(tmp_path / "in" / name, np.roll(create_scene(), 16 * index, axis=0))
    detect("--output-format", "coco")
    shutil.move("out", "data")
    detect(source="data/images")
    assert rcnn_family.evaluate_detections("out/detections.json", "data")["voc_map"] == 1


def test_workers_write_what_one_worker_writes(detect, tmp_path, monkeypatch, two_threads, capsys):
    for index in range(40):
        write_scene(tmp_path / "in" / f"{index}.png", np.roll(create_scene(), index, axis=0))
    write_scene(tmp_path / "in" / "20-blank.png", BLANK)
    (tmp_path / "in" / "30-corrupt.png").write_text("no image")
    raise_on_blank_image(monkeypatch, MemoryError())
    detect_frame, detector_ids = ColorDetector.detect_frame, set()
    barrier = threading.Barrier(2, timeout=30)

    def detect_on_both_workers(detector, *arguments):
        if len(detector_ids) < 2:
            detector_ids.add(id(detector))
            barrier.wait()
        return detect_frame(detector, *arguments)

    monkeypatch.setattr(ColorDetector, "detect_frame", detect_on_both_workers)
    assert detect() == 2
    assert len(detector_ids) == 2
    assert "2 of 42 files failed" in capsys.readouterr().err
    outputs = read_tree(tmp_path / "out")
    shutil.rmtree(tmp_path / "out")
    torch.set_num_threads(1)
    assert detect() == 2
    assert read_tree(tmp_path / "out") == outputs


def test_interruption_stops_the_workers(detect, tmp_path, monkeypatch, two_threads):
    for index in range(40):
        write_scene(tmp_path / "in" / f"{index:02}.png", BLANK if index == 10 else None)
    raise_on_blank_image(monkeypatch, KeyboardInterrupt)
    assert detect() == 130
    assert {record["image_id"] for record in read_records()} == set(range(10))
