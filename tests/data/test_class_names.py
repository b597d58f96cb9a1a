import pytest
import timm
import torch
from timm.data import ImageNetInfo

import fastbin
from fastbin.data.class_names import class_places, imagenet_words, match_classes, one_spelling
from fastbin.training import sources

IDS = list(ImageNetInfo().label_names())
WORDS = [imagenet_words()[name] for name in IDS]
FIRST_WORDS = [words.partition(",")[0].replace(" ", "_") for words in WORDS]
CRANE_BIRD, CRANE, SWIMSUIT = map(IDS.index, ("n02012849", "n03126707", "n03710721"))
FOLDERS = [{CRANE_BIRD: "crane_bird", SWIMSUIT: "tank_suit"}.get(row, word) for row, word in enumerate(FIRST_WORDS)]


@pytest.mark.parametrize(
    "names",
    [FOLDERS, [f"{name}-{word}" for name, word in zip(IDS, FIRST_WORDS, strict=True)], [str(n) for n in range(1000)]],
)
def test_imagenets_classes_are_matched_by_word_id_or_index(names):
    assert [names[row] for row in match_classes(sorted(names), IDS)] == sorted(names)


@pytest.mark.parametrize("names", [["mouse", "hamster"], list("0123456789"), [str(n + 1) for n in range(1000)]])
def test_names_that_fit_by_chance_are_not_matched(names):
    assert match_classes(names, IDS) is None


def test_a_homonym_is_not_guessed():
    assert class_places([*FOLDERS[:10], "crane"], IDS) == [*range(10), None]


def test_spellings_of_one_name_are_one_class_but_letters_keep_their_case():
    assert list(one_spelling(["Red fox", "red  Fox ", "a", "A"]).values()) == ["Red fox", "Red fox", "a", "A"]


@pytest.mark.parametrize("unknown", [False, True])
def test_no_row_of_a_pretrained_head_ends_up_under_another_name(monkeypatch, unknown):
    trained = timm.create_model("test_resnet")

    def open_model(source, scheme, **options):
        model = timm.create_model("test_resnet", **options)
        model.load_state_dict(trained.state_dict())
        return model

    monkeypatch.setattr(sources, "open_model", open_model)
    classes = sorted(["unicorn" if unknown else FOLDERS[0], *FOLDERS[1:]])
    model, knows_classes = sources.open_classifier("test_resnet.r160_in1k", classes, num_classes=1000)
    assert knows_classes != unknown
    assert model.fc.weight[classes.index("goldfish")].equal(trained.fc.weight[1])
    if unknown:
        assert not (model.fc.weight[classes.index("unicorn")] == trained.fc.weight).all(1).any()


def test_a_head_without_names_is_not_matched_to_imagenets_words(tmp_path):
    fastbin.save(fastbin.create_model("test_resnet"), tmp_path / "model.safetensors")
    with torch.no_grad():
        known = [sources.open_classifier(str(tmp_path), names, num_classes=1000)[1] for names in (IDS, sorted(FOLDERS))]
    assert known == [True, False]


def test_a_head_without_names_fits_only_classes_that_have_one_order():
    assert not sources.may_match_by_count(["ant", "Zebra"])
    assert not sources.may_match_by_count(["size2", "size10"])
    assert sources.may_match_by_count(["Ant", "Zebra"])
    assert sources.may_match_by_count([str(number) for number in range(12)])
    assert sources.may_match_by_count(["T-shirt", "Trouser", "Pullover"])  # a data set that numbers its own
