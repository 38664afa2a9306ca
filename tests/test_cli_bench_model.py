"""`bench --model` and `bench --compare`. Nothing here depends on how long anything takes."""

import codecs
import copy
import json
import math
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import agron_kernels as ak
from agron_kernels._cli import cases, compare, main, measure, model_shapes, output

RELEASED = Path(__file__).parent / "data" / "formats" / "bench_v1.json"
LLAMA = {"model_type": "llama", "vocab_size": 101, "hidden_size": 16, "intermediate_size": 24}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True}
MARKUP = "[bold red]x[/oops] :smile: \x1b[2J"
AS_TEXT = "[bold red]x[/oops] :smile: \\x1b[2J"
SAVED_AS = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    bandwidth = measure.Bandwidth
    monkeypatch.setattr(measure, "start_afresh", lambda device: None)
    monkeypatch.setattr(measure, "Bandwidth", lambda device, size, clock: bandwidth(device, 1024))


@pytest.fixture
def folder_of(tmp_path):
    pytest.importorskip("transformers")

    def make(config, name="model"):
        (folder := tmp_path / name).mkdir(parents=True)
        (folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return folder

    return make


def bench(*arguments):
    return main(["bench", "--cpu", "--quick", *map(str, arguments)])


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs `bench`, which must stop before it allocates or writes. Returns the one line that it prints."""

    def run(*arguments):
        monkeypatch.setattr(measure, "Bandwidth", lambda *_: pytest.fail("it has allocated"))
        assert bench(*arguments, "--json", tmp_path / "new.json") == 2
        printed = capsys.readouterr()
        assert printed.out == "" and not (tmp_path / "new.json").exists()
        (line,) = printed.err.splitlines()
        return line

    return run


def test_a_model_is_timed_at_its_own_shapes_and_compared_with_itself(folder_of, tmp_path, capsys):
    folder, saved = folder_of(LLAMA, MARKUP), tmp_path / "run.json"
    assert bench("--model", folder, "--tokens", 12, "--dtype", "bfloat16", "--json", saved) == 0
    result, printed = json.loads(saved.read_text()), capsys.readouterr().out
    count = 101 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 24 + 2 * 16) + 16  # the head is tied
    assert [row["size"] for row in result["rows"]] == ["12x101"] * 4 + ["12x16x101"] + [f"{count:,} weights"] * 3
    assert all(row["dtype"] == "bf16" and "eager" in row["others"] for row in result["rows"])
    assert result["model"]["weights"] == count and result["complete"]
    assert AS_TEXT in printed and "\x1b" not in printed and "peer, MB" in printed
    head = result["rows"][4]["errors"]
    assert all(0 < row["errors"]["ours"] < math.inf for row in result["rows"]) and head["ours"] < head["peer"]

    assert bench("--model", folder, "--tokens", 12, "--dtype", "bf16", "--op", "adamw", "--compare", saved) == 0
    assert "5 of the 8 earlier rows did not run this time." in capsys.readouterr().out


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "vocab_size": 101, "n_embd": 16, "n_layer": 1, "n_head": 2},
        {"model_type": "t5", "vocab_size": 101, "d_model": 16, "d_ff": 8, "num_layers": 1},
        LLAMA | {"tie_word_embeddings": False, "num_key_value_heads": 1},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_shapes_are_those_of_the_real_model(config, folder_of):
    import transformers as hf

    shapes = model_shapes.find(str(folder := folder_of(config)))
    auto = hf.AutoModelForSeq2SeqLM if config["model_type"] == "t5" else hf.AutoModelForCausalLM
    model = auto.from_config(hf.AutoConfig.from_pretrained(folder))
    assert shapes.parameters == [p.shape for p in model.parameters()]
    assert (shapes.classes, shapes.features) == (101, 16)


def test_a_name_fetches_only_the_config(folder_of, monkeypatch, refusal):
    config, asked = folder_of(LLAMA) / "config.json", []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *file: asked.append(file) or config)
    assert model_shapes.find("owner/name").classes == 101 and asked == [("owner/name", "config.json")]
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=OSError("no such\n\nmodel")))
    assert refusal("--model", "owner/other").endswith("no config for it: no such model")


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_users_save_them_read_like_clean_ones(form, folder_of, tmp_path):
    odd = folder_of(SAVED_AS[form](json.dumps(LLAMA, indent=1)), "odd") / "config.json"
    assert model_shapes.find(str(odd))[1:] == model_shapes.find(str(folder_of(LLAMA)))[1:]
    (tmp_path / "old.json").write_bytes(SAVED_AS[form](RELEASED.read_text()))
    assert compare.load(tmp_path / "old.json").rows == compare.load(RELEASED).rows


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"model_type": "llama",}', "line 1 column"),
        (b"\xff\x00\xfe", "not valid JSON"),
        ([], "must hold a JSON object"),
        ({"vocab_size": 5}, 'has no "model_type"'),
        ({"model_type": MARKUP}, AS_TEXT),
        ({"model_type": "resnet"}, "no output layer"),
        (LLAMA | {"hidden_size": "wide"}, "hidden_size"),
        (LLAMA | {"vocab_size": -3}, "-3"),
        (LLAMA | {"vocab_size": 0}, "empty output layer"),
        (LLAMA | {"num_hidden_layers": 10**9}, "1000000000 layers"),
        (LLAMA | {"parts": [{"text_config": {"n_layer": 10**6}}]}, 'layers in "n_layer", and the limit is 2000'),
        (LLAMA | {"vision_config": {"depths": [2, 1e6]}}, "limit is 2000"),
        ({"model_type": "switch_transformers", "num_experts": 10**6}, "1000000 experts"),
        (LLAMA | {"num_labels": 10**9}, "limit is 100000"),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_bad_config_gets_one_line(config, cause, folder_of, refusal):
    line = refusal("--model", folder_of(config))
    assert cause in line and "config.json" in line


def test_a_config_that_is_too_large_in_any_other_way_is_refused(folder_of, refusal, monkeypatch):
    monkeypatch.setattr(model_shapes, "_MOST_SECONDS", 0.2)
    config = {
        "model_type": "switch_transformers",
        "num_experts": 10_000,
        "num_layers": 5,
        "num_sparse_encoder_layers": 5,
    }
    assert "the limit for building it is 0.2 s" in refusal("--model", folder_of(config))
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0) and signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_limit_on_time_outlives_an_interrupt_that_python_drops(monkeypatch):
    monkeypatch.setattr(model_shapes, "_MOST_SECONDS", 0.05)

    def spin():
        for _ in range(10**9):
            pass

    class Slow:
        def __del__(self):
            spin()

    def build():
        Slow()
        spin()

    with pytest.raises(model_shapes._TooSlow):
        model_shapes._in_time(build)


def test_a_missing_file_gets_one_line(folder_of, tmp_path, refusal):
    assert refusal("--model", tmp_path).endswith("config.json: No such file or directory")
    assert refusal("--model", tmp_path / "absent").endswith("absent: No such file or directory")
    assert refusal("--compare", tmp_path / "absent.json").endswith("absent.json: No such file or directory")


def test_shapes_that_do_not_fit_are_refused(folder_of, refusal):
    assert "Pass fewer --tokens. These fit: --op adamw" in refusal("--model", folder_of(LLAMA), "--tokens", 10**13)
    line = refusal("--model", huge := folder_of(LLAMA | {"intermediate_size": 10**12}, "huge"), "--tokens", 4)
    assert "does not fit: clip + AdamW" in line and "These fit: --op z_loss" in line and "--tokens" not in line
    with pytest.raises(pytest.fail.Exception, match="it has allocated"):
        bench("--model", huge, "--tokens", 4, "--op", "z_loss")


def test_a_setting_that_cannot_apply_is_refused(refusal, capsys):
    assert "need --model" in refusal("--tokens", 5) and "need --model" in refusal("--dtype", "bf16")
    assert "no row for muon" in refusal("--model", ".", "--op", "muon")
    with ak.checked():
        assert "AGRON_CHECK" in refusal()
    assert main(["bench", "--model", ".", "--compile-lists"]) == 2
    with pytest.raises(SystemExit, match="2"):
        bench("--model", ".", "--tokens", 0)
    assert "positive whole number" in capsys.readouterr().err


def test_a_released_result_is_compared_and_its_names_stay_text(tmp_path, monkeypatch, capsys):
    rows = [row for row in cases.rows(quick=True) if row.case.size.label == "8x1000"]
    monkeypatch.setattr(cases, "rows", lambda quick: rows)
    old = json.loads(RELEASED.read_text())
    old["machine"]["cpu"] = MARKUP
    (path := tmp_path / "[red]old.json").write_text(json.dumps(old))
    assert bench("--compare", path, "--json", path) == 0  # The old result is read before it is replaced.
    beside = capsys.readouterr().out.partition(f"Beside {path}")[2]
    lines = [line.split() for line in beside.splitlines() if "8x1000" in line]
    assert lines[0][:3] == ["z-loss", "8x1000", "0.312"] and lines[-1][-1] == "new"
    assert f"cpu was {AS_TEXT} and is" in beside
    assert json.loads(path.read_text())["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"seconds": 0.030, "fastest": 0.030}, ""),
        ({"seconds": 0.040, "fastest": 0.039}, "slower"),
        ({"seconds": 0.040, "fastest": 0.028}, ""),  # as large a change, in a noisy run
        ({"seconds": 0.040, "fastest": 0.040, "runs": 1}, ""),
        ({"seconds": 0.020, "fastest": 0.020, "peak_extra_bytes": 3e8}, "faster, more memory"),
        ({"peak_extra_bytes": 0}, "less memory"),
        ({"peak_extra_bytes": None}, ""),
    ],
)
def test_only_a_change_beyond_the_noise_is_marked(change, verdict):
    earlier = compare.load(RELEASED)
    result = copy.deepcopy(earlier.result)
    result["rows"][0]["ours"] |= change
    first, *others = (cells[-1] for cells in compare.sheet(earlier, result).rows)
    assert first == verdict and set(others) == {""}
    assert compare.notes(earlier, result) == []


def test_failed_rows_and_unrelated_results_are_named(tmp_path):
    good, failed = compare.load(RELEASED), json.loads(RELEASED.read_text())
    failed["rows"] = [{key: failed["rows"][0][key] for key in ("kind", "work", "size", "dtype")} | {"failure": "OOM"}]
    (tmp_path / "failed.json").write_text(json.dumps(failed))
    assert compare.sheet(good, failed).rows[0][-1] == "fails now"
    assert compare.sheet(compare.load(tmp_path / "failed.json"), good.result).rows[0][-1] == "failed before"
    assert "no row in common" in compare.notes(good, failed | {"rows": []})[0]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda old: old.update(command="verify"), "not a result of `bench"),
        (lambda old: old.update(version=output.VERSION + 1), "has version 2"),
        (lambda old: old["rows"].insert(0, 7), 'row 1 has no valid "kind"'),
        (lambda old: old["rows"][1].pop("ours"), 'row 2 has no valid "ours"'),
        (lambda old: old["rows"][0]["ours"].update(seconds=0), '"seconds"'),
        (lambda old: old["rows"][0]["ours"].update(fastest=float("nan")), '"fastest"'),
        (lambda old: old["rows"][0]["ours"].update(peak_extra_bytes="many"), '"peak_extra_bytes"'),
        (lambda old: old["rows"][0]["others"].update(eager=None), '"others"'),
    ],
)
def test_a_malformed_result_gets_one_line(spoil, cause, tmp_path, refusal):
    spoil(old := json.loads(RELEASED.read_text()))
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert cause in refusal("--compare", tmp_path / "old.json")


def test_a_speech_model_keeps_its_encoder(folder_of):
    shapes = model_shapes.find(str(folder_of({"model_type": "whisper"})))
    assert sum(torch.Size(shape).numel() for shape in shapes.parameters) == 37_760_640
