import pickle
import tracemalloc

import numpy as np
import pytest

import edm_jax as edm
from edm_jax.main import main
from edm_jax.settings.config import section
from tests import snapshots
from tests.helpers import TINY, as_flags, flat_weights, normal, relative_error
from tests.snapshots import Named, dumps, module, tensor


def load_bytes(tmp_path, content):
    (tmp_path / "model.pkl").write_bytes(content)
    return edm.load(tmp_path / "model.pkl")


def test_a_snapshot_opens_from_a_url_with_its_licence_and_is_cached(model, server, capsys):
    (server.folder / "edm.pkl").write_bytes(snapshots.snapshot(model))
    for _ in range(2):
        assert edm.load(f"{server.url}/edm.pkl").fingerprint == model.fingerprint
    assert len(server.requests) == 1 and capsys.readouterr().err.count("CC BY-NC-SA") == 1
    with pytest.raises(edm.UserError, match="HTTP 404"):
        edm.load(f"{server.url}/other.pkl")


@pytest.mark.slow
def test_an_import_is_scored_saved_and_fine_tuned(model, photos, tmp_path, capsys):
    imported, source = load_bytes(tmp_path, snapshots.snapshot(model)), f"--model={tmp_path / 'model.pkl'}"
    imported.save(tmp_path / "saved")
    assert edm.load(tmp_path / "saved").fingerprint == model.fingerprint

    flags = [source, *as_flags(section(TINY, "evaluate.", "sampler."))]
    assert main(["--mode=evaluate", *flags]) == 1 and "Set evaluate.reference" in capsys.readouterr().err
    flags.append(f"--config.data.source={photos}")
    assert main(["--mode=evaluate", *flags]) == 0 and "pixel Fréchet distance" in capsys.readouterr().out
    training = {key: value for key, value in section(TINY, "train.").items() if key != "train.validation_images"}
    assert main([*flags, *as_flags(training), f"--workdir={tmp_path / 'tuned'}"]) == 0
    assert 0 < relative_error(flat_weights(edm.load(tmp_path / "tuned")), flat_weights(model)) < 0.02


@pytest.mark.parametrize(
    "name", ["os.mkdir", "builtins.exec", "torch.load", "numpy.load", "dnnlib.util.call_func_by_name"]
)
def test_a_global_off_the_allow_list_is_refused_and_nothing_runs(tmp_path, name):
    with pytest.raises(edm.UserError, match=f"{name}.*not on the allow-list"):
        load_bytes(tmp_path, dumps({"ema": Named(name, (str(tmp_path / "ran"),))}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        ({"ema": module("ECMPrecond", img_resolution=8)}, "wrapper class 'ECMPrecond' is not implemented"),
        ({"ema": Named("training.networks.ECMPrecond", ())}, "names 'training.networks.ECMPrecond'"),
        ({"ema": module("VPPrecond", img_resolution=8, M=4000)}, "VPPrecond has other constants"),
        ({"G_ema": module("Generator")}, "has no `ema` network"),
        ({"ema": module("VEPrecond", children={"model": module("UViT")}, img_resolution=8)}, "network class 'UViT'"),
        (
            {"ema": module("Precond", children={"unet": module("UNet", children={"enc": module("ModuleDict")}, label_balance=0.3)},
                           parameters={"unet.out_conv.weight": tensor(normal(3))}, img_resolution=8, sigma_data=0.5)},
            "label_balance is not 0.5",
        ),
    ],
)  # fmt: skip
def test_an_intact_snapshot_that_is_not_implemented_is_not_called_damaged(tmp_path, snapshot, cause):
    with pytest.raises(edm.UserError, match=f"model.pkl cannot be imported: .*{cause}") as error:
        load_bytes(tmp_path, dumps(snapshot))
    assert "damaged" not in str(error.value)


def _nested(wrap, value, times):
    for _ in range(times):
        value = wrap(value)
    return value


def _shared_tuples_as_key():
    doubling = (pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2) * 60
    return pickle.EMPTY_DICT + pickle.NONE + doubling + pickle.NONE + pickle.SETITEM + pickle.STOP


def _module_inside_itself():
    record = module("EDMPrecond").arguments[0]
    record["state"]["_modules"]["model"] = outer = Named(module("").name, (record,))
    return dumps({"ema": outer})


HOSTILE = {
    "a terabyte announced": pickle.BINBYTES8 + (2**40).to_bytes(8, "little"),
    "a huge memo index": pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.STOP,
    "2^60 tuples to hash": _shared_tuples_as_key(),
    "100^7 modules": dumps(
        {"ema": _nested(lambda child: module("A", children=dict.fromkeys(range(100), child)), module("A"), 7)}
    ),
    "a module inside itself": _module_inside_itself(),
    "a tensor past its storage": dumps({"ema": module("A", {"weight": tensor(normal(4), (10**6, 10**6))})}),
    "nothing": b"",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_files_built_to_exhaust_a_reader_are_refused_in_little_memory(tmp_path, name):
    tracemalloc.start()
    try:
        with pytest.raises(edm.UserError, match="not an NVIDIA snapshot"):
            load_bytes(tmp_path, HOSTILE[name])
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_damaged_copies_are_refused_in_a_line_or_still_whole(model, tmp_path):
    """A changed byte inside a tensor's data cannot be told from a weight, as the format has no checksum."""
    content, rng, refused = snapshots.snapshot(model), np.random.default_rng(0), 0
    for end in rng.integers(len(content), size=40):
        with pytest.raises(edm.UserError, match="is damaged"):
            load_bytes(tmp_path, content[:end])
    for trial in range(240):
        at, damaged = rng.integers(len(content)), bytearray(content)
        damaged[at : at + (1, 8, 30)[trial % 3]] = rng.bytes((1, 8, 3)[trial % 3])
        try:
            loaded = load_bytes(tmp_path, damaged)
        except edm.UserError as error:
            assert "model.pkl" in str(error) and "\n" not in str(error)
            refused += 1
        else:
            assert np.isfinite(flat_weights(loaded)).all()
            assert np.sum(flat_weights(loaded) != flat_weights(model)) <= 3
    assert refused > 120
